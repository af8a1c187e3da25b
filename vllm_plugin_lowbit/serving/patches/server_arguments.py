"""Lets lowbit fill in a server's flags once it knows the model, and before vLLM uses them.

Only this call sees the server's flags together with the engine's, and the parser of reasoning must
be set between the model's config and the engine's. This can go when vLLM chooses parsers itself.
"""

from argparse import Namespace
from collections.abc import Callable

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patches.log_lines import NO_BUDGET
from vllm_plugin_lowbit.serving.patching import install, patch

FLAGS = "lowbit_server_flags"


@patch(EngineArgs)
def from_cli_args(stock: Callable, cls: type[EngineArgs], args: Namespace) -> EngineArgs:
    if not (hasattr(args, "api_key") and will_be_ours(getattr(args, "quantization", None))):
        return stock(cls, args)
    from vllm_plugin_lowbit.serving.server.settling import name_the_model

    name_the_model(args)
    arguments = stock(cls, args)
    vars(arguments)[FLAGS] = args
    return arguments


@patch(EngineArgs, where=lambda self: FLAGS in vars(self))
def create_model_config(stock: Callable, self: EngineArgs) -> ModelConfig:
    from vllm_plugin_lowbit.serving.server.settling import CHOSE_REASONING, set_parsers

    model = stock(self)
    install("template_deadline")
    set_parsers(vars(self)[FLAGS], self, model)
    if CHOSE_REASONING in vars(model):
        NO_BUDGET.drop()
    return model
