"""Fills in the server's flags that depend on its model. One that the user has given stays."""

from argparse import Namespace
from pathlib import Path

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_plugin_lowbit.checkpoint.opening import FILE_SUFFIXES
from vllm_plugin_lowbit.serving.server.parsers import choose_parsers
from vllm_plugin_lowbit.text import printable

logger = init_logger("vllm.lowbit")

# These are left on the model's config: why a request may not have tools, and who chose the parser.
NO_TOOLS, CHOSE_REASONING = "lowbit_no_tools", "lowbit_chose_reasoning"
IGNORED = (
    "the model's chat template ignores tools, so the model would never see them. Use a model that "
    "was trained on tools, or give the server a template for them with --chat-template"
)
UNKNOWN = "lowbit does not know how this model writes a call. Give the server --tool-call-parser"
TURNED_OFF = "the server was started with --no-enable-auto-tool-choice"


def name_the_model(flags: Namespace) -> None:
    logger.info("lowbit: loading %s", printable(flags.model))
    file = Path(flags.model).expanduser()
    if not flags.served_model_name and file.suffix in FILE_SUFFIXES and file.is_file():
        flags.served_model_name = [flags.model, file.stem]


def set_parsers(flags: Namespace, arguments: EngineArgs, model: ModelConfig) -> None:
    if model.skip_tokenizer_init or model.runner_type != "generate":
        return
    chosen = choose_parsers(model, flags)
    flags.tool_call_parser = flags.tool_call_parser or chosen.tools
    if flags.enable_auto_tool_choice is None:
        flags.enable_auto_tool_choice = bool(flags.tool_call_parser)
    structured = flags.structured_outputs_config
    if flags.reasoning_parser is None and not structured.reasoning_parser and chosen.reasoning:
        flags.reasoning_parser = arguments.reasoning_parser = chosen.reasoning
        vars(model)[CHOSE_REASONING] = True
        given = flags.default_chat_template_kwargs or {}
        flags.default_chat_template_kwargs = chosen.template_defaults | given
    obstacles = {
        IGNORED: not chosen.shows_tools,
        UNKNOWN: not flags.tool_call_parser,
        TURNED_OFF: not flags.enable_auto_tool_choice,
    }
    vars(model)[NO_TOOLS] = next((why for why, holds in obstacles.items() if holds), None)
