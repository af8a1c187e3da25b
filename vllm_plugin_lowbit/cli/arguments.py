"""The commands and their flags. Nothing heavy is imported until one runs."""

import argparse
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from vllm_plugin_lowbit.cli import commands
from vllm_plugin_lowbit.options import Options

MODEL = "a folder, a name on the hub, or a GGUF or torchao file"
ROUNDINGS = Options.choices("weights")


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """The result's `run` is the command's function, which takes all the rest."""
    parser = make_parser()
    known, rest = parser.parse_known_args(arguments)
    given = vars(known)
    if "vllm_flags" not in given:
        return vars(parser.parse_args(arguments))
    # Only vLLM knows how many values each of its flags takes, so ours stand before them.
    words = list(takewhile(lambda word: not word.startswith("-") or " " in word, rest))
    if not words or (known.run is commands.run and len(words) > 2):
        given["parser"].error("name the model before any flag of vLLM's, and quote a prompt")
    del given["parser"]
    return given | {"words": words, "vllm_flags": rest[len(words) :]}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lowbit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, purpose, add_flags in (
        (commands.serve, "serve several models on one port, each from its first request", _serve),
        (commands.run, "chat with a model in the terminal", _run),
        (commands.doctor, "check that the plugin will work here", _json),
        (commands.inspect, "say what a model is, and whether it fits", _inspect),
        (commands.compare, "measure how far models are from a reference", _compare),
        (commands.tune, "train a LoRA adapter on chats", _tune),
        (commands.export, "write a rounded model, a merged one, or a GGUF adapter", _export),
    ):
        command = subparsers.add_parser(run.__name__, help=purpose, description=purpose)
        command.set_defaults(run=run)
        add_flags(command)
    return parser


def _pass_flags_to_vllm(command: argparse.ArgumentParser, usage: str, model: str) -> None:
    command.usage, command.allow_abbrev = f"%(prog)s {usage} [FLAG...]", False
    command.epilog = f"MODEL is {model}. Any other flag goes to `vllm serve`."
    command.set_defaults(vllm_flags=[], parser=command)


def _serve(command: argparse.ArgumentParser) -> None:
    model = f"{MODEL}; a model of Ollama's; a folder of models; or a TOML file that lists some"
    _pass_flags_to_vllm(command, "MODEL...", model)
    _flag(command, "--host", "the address (default: 127.0.0.1, or with a key all)")
    _flag(command, "--port", "the port (default: 8000)", type=_number(int, ge=0, lt=1 << 16))
    purpose = "what all models together may take (default: what is free)"
    _flag(command, "--memory-gb", purpose, type=_number(float, gt=0))
    purpose = "stop a model after so long without a request (default: only to make room)"
    _flag(command, "--idle-seconds", purpose, type=_number(float, ge=0))


def _run(command: argparse.ArgumentParser) -> None:
    _pass_flags_to_vllm(command, "MODEL [PROMPT]", f"{MODEL}, or a model of Ollama's")
    _flag(command, "--system", "the system text")
    _flag(command, "--temperature", "0 is greedy (default: the model's)", type=_number(float, ge=0))


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def _inspect(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help=MODEL)
    purpose = "how a checkpoint that is not quantized will be rounded"
    _flag(command, "--weights", purpose, Options().weights, choices=ROUNDINGS)
    _json(command)


def _compare(command: argparse.ArgumentParser) -> None:
    command.add_argument("models", metavar="model", nargs="+", help=MODEL)
    command.add_argument("reference", help="the model to compare them with, in any such form")
    _flag(
        command,
        "--plot",
        "draw size against divergence, as PNG, SVG or PDF",
        type=_path,
        metavar="FILE",
    )
    _flag(command, "--text", "a UTF-8 file (default: Python's reference manual)", type=_path)
    _flag(command, "--context", "tokens in a window", 512, type=_number(int, gt=0))
    purpose = "use only so many (default: all of --text, or 16 of the built-in text)"
    _flag(command, "--windows", purpose, dest="most_windows", metavar="N", type=_number(int, gt=0))
    for flag, role in (("--weights", "model"), ("--reference-weights", "reference")):
        _flag(command, flag, f"round the {role} as the engine does", "keep", choices=ROUNDINGS)
    purpose = "whether the inputs of quantized layers are rounded"
    _flag(
        command,
        "--activations",
        purpose,
        Options().activations,
        choices=Options.choices("activations"),
    )
    _json(command)


def _tune(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help=MODEL)
    command.add_argument("chats", type=_path, help="JSON Lines, a JSON array or Parquet")
    command.add_argument("out", type=_path, help="the adapter's folder")
    purpose = f"round a model that is not quantized (default: {Options().weights}, as the engine)"
    _flag(command, "--weights", purpose, choices=ROUNDINGS)
    purpose = "passes over the chats (default: 3, or as many as make 100 steps)"
    _flag(command, "--epochs", purpose, type=_number(int, gt=0))
    _flag(command, "--rank", "the adapter's rank", 16, type=_number(int, gt=0, le=512))
    _flag(command, "--learning-rate", "at the first step", 3e-4, type=_number(float, gt=0))
    _flag(command, "--batch", "examples in a step", 1, type=_number(int, gt=0))
    purpose = "the share of the chats that only measure the loss"
    _flag(command, "--held-out", purpose, 0.1, type=_number(float, ge=0, lt=1))
    _flag(command, "--save-seconds", "time between checkpoints", 60, type=_number(float, ge=0))
    command.add_argument("--force", action="store_true", help="replace an adapter or another run")


def _export(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help=MODEL)
    command.add_argument("out", type=_path, help="the folder or the GGUF file to write")
    purpose = f"how to round a model, or the matrices of a merge (default: {Options().weights})"
    _flag(command, "--weights", purpose, choices=ROUNDINGS)
    purpose = "how to round the output head, and an embedding that is tied to it"
    _flag(command, "--head", purpose, Options().head, choices=Options.choices("head"))
    _flag(command, "--adapter", "merge this PEFT folder or GGUF adapter", type=_path)
    purpose = "write the adapter alone, as a GGUF for llama.cpp and Ollama"
    command.add_argument("--adapter-only", action="store_true", help=purpose)
    command.add_argument("--force", action="store_true", help="replace an earlier export at OUT")


def _flag(
    command: argparse.ArgumentParser, name: str, purpose: str, default: Any = None, **options: Any
) -> None:
    note = "" if default is None else " (default: %(default)s)"
    command.add_argument(name, default=default, help=purpose + note, **options)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _number(kind: Any, **limits: Any) -> Callable[[str], Any]:
    adapter: TypeAdapter = TypeAdapter(Annotated[kind, Field(allow_inf_nan=False, **limits)])

    def parse(text: str) -> Any:
        try:
            return adapter.validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(error.errors()[0]["msg"]) from None

    return parse
