"""Each command calls its tool, prints the result and returns the exit status.

A tool is imported only when it runs, since most of them need torch.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vllm_plugin_lowbit import installation
from vllm_plugin_lowbit.cli import reports
from vllm_plugin_lowbit.cli.reports import INTERRUPTED, say
from vllm_plugin_lowbit.host import size_text
from vllm_plugin_lowbit.text import printable


def serve(
    words: list[str], vllm_flags: list[str], host: str | None, port: int | None, **flags: Any
) -> int:
    from vllm_plugin_lowbit.gateway.catalog import entries_in

    entries = [entry for listed in words for entry in entries_in(listed)]
    installation.check_plugin_loads()
    from vllm_plugin_lowbit.gateway.port import serve

    address = {"--host": host, "--port": port}
    vllm_flags += [f"{name}={value}" for name, value in address.items() if value is not None]
    serve(entries, vllm_flags, **flags)
    return 0


def run(
    words: list[str], vllm_flags: list[str], system: str | None, temperature: float | None
) -> int:
    from vllm_plugin_lowbit.cli.terminal_chat import TerminalChat, first_question
    from vllm_plugin_lowbit.gateway.catalog import entry_for

    entry, question = entry_for(words[0]), first_question(words[1:])
    entry.system = entry.system if system is None else system
    if temperature is not None:
        entry.chat_defaults["temperature"] = temperature
    installation.check_plugin_loads()
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    reports.warn(f"Loading {words[0]} ...")
    from vllm_plugin_lowbit.gateway.conversation import conversation_with

    with conversation_with(entry, vllm_flags) as conversation:
        chat = TerminalChat(conversation)
        return chat.ask(question) if question else chat.go_on()


def doctor(as_json: bool) -> int:
    from vllm_plugin_lowbit.tools.doctor import examine

    report = examine()
    _print(report, as_json, reports.print_examination)
    return 0 if report["ok"] else 1


def inspect(as_json: bool, **flags: Any) -> int:
    from vllm_plugin_lowbit.tools import inspection

    _print(inspection.inspect(**flags), as_json, reports.print_inspection)
    return 0


def compare(as_json: bool, plot: Path | None, **flags: Any) -> int:
    from vllm_plugin_lowbit.cli.plot import plotter
    from vllm_plugin_lowbit.tools import comparison

    def with_progress(windows: Any, name: str) -> tqdm:
        return tqdm(windows, printable(name), unit=" windows")

    draw = plotter(plot) if plot else None  # Any fault of the flag shows before the long part.
    results = comparison.compare(**flags, track=with_progress)
    if len(results) == 1:
        _print(results[0], as_json, reports.print_comparison)
    else:
        _print({"comparisons": results}, as_json, reports.print_comparisons)
    if draw:
        draw(results)
    return 0


def tune(out: Path, **flags: Any) -> int:
    from vllm_plugin_lowbit.cli.training_progress import TrainingProgress
    from vllm_plugin_lowbit.tools import tuning

    if not tuning.tune(out, **flags, callbacks=[TrainingProgress()]):
        return INTERRUPTED
    say(f"Wrote the adapter to {out}.")
    return 0


def export(out: Path, **flags: Any) -> int:
    from vllm_plugin_lowbit.tools.export import export

    written = export(out=out, **flags)
    size = sum(file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file())
    kinds = ", ".join(f"{count} x {kind}" for kind, count in written.most_common())
    say(f"Wrote {out} ({size_text(size)}): {kinds}.")
    return 0


def _print(report: reports.Report, as_json: bool, print_as_text: Callable) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_as_text(report)
