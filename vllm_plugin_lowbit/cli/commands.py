"""Each command calls its tool, prints the result and returns the exit status.

A tool is imported only when it runs, since most of them need torch.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vllm_plugin_lowbit.cli import reports
from vllm_plugin_lowbit.cli.reports import INTERRUPTED, say
from vllm_plugin_lowbit.host import size_text
from vllm_plugin_lowbit.text import printable


def doctor(as_json: bool) -> int:
    from vllm_plugin_lowbit.tools.doctor import examine

    report = examine()
    _print(report, as_json, reports.print_examination)
    return 0 if report["ok"] else 1


def inspect(as_json: bool, **flags: Any) -> int:
    from vllm_plugin_lowbit.tools import inspection

    _print(inspection.inspect(**flags), as_json, reports.print_inspection)
    return 0


def compare(as_json: bool, **flags: Any) -> int:
    from vllm_plugin_lowbit.tools import comparison

    def with_progress(windows: Any, name: str) -> tqdm:
        return tqdm(windows, printable(name), unit=" windows")

    _print(comparison.compare(**flags, track=with_progress), as_json, reports.print_comparison)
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
