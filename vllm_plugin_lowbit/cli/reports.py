"""What the commands print. Any of it may quote a file."""

import logging
import sys
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from vllm_plugin_lowbit.host import size_text
from vllm_plugin_lowbit.options import rounding_text
from vllm_plugin_lowbit.text import printable

Report = dict[str, Any]
INTERRUPTED = 130  # The exit status.


def say(text: object) -> None:
    print(printable(text), flush=True)


def warn(text: object) -> None:
    print(printable(text), file=sys.stderr)


class Notes(logging.Handler):
    """Prints what a tool logs as it works."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            warn(record.getMessage())
        else:
            say(record.getMessage())


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    return console


def print_examination(report: Report) -> None:
    for process, rows in groupby(report["seams"], lambda row: row["process"]):
        say(f"What lowbit changes in {process}:")
        for row in rows:
            when = "" if row["when"] == "always" else f" ({row['when']})"
            say(f"  {row['module']}{when}: {row['purpose']}")
            if row["problem"] and not row["required"]:
                say(f"    Skipped, because {row['problem']}")
    for check in report["checks"]:
        say(f"FAIL  {check['problem']}" if check["problem"] else f"ok    {check['finding']}")


def print_comparison(report: Report) -> None:
    table = Table("", "Name", "Perplexity", "Files", "In memory", box=box.SIMPLE_HEAD)
    table.columns[1].overflow = "fold"
    for role in ("model", "reference"):
        side = report[role]
        sizes = size_text(side["file_bytes"]), size_text(side["memory_bytes"])
        table.add_row(role.title(), name_of(side), _with_error(side, "perplexity", ".3f"), *sizes)
    divergence = report["kl_divergence"]
    plain_console().print(
        table,
        f"KL divergence, mean:            {_with_error(divergence, 'mean', '.6f')}",
        f"KL divergence, 99th percentile: {_with_error(divergence, 'p99', '.6f')}",
        f"Equal first choices:            {_with_error(report, 'equal_first_choices', '.2%')}",
        _scored_line(report),
        sep="\n",
    )
    if advice := report["model"]["serving"]:
        say(f"The model's weights were {rounding_text(report['model']['weights'])}.")
        say(advice)


def print_comparisons(report: Report) -> None:
    results = sorted(report["comparisons"], key=lambda result: result["model"]["memory_bytes"])
    titles = "Files", "In memory", "KL divergence", "Equal first choices", "Perplexity"
    table = Table("Model", *titles, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"

    def add(side: Report, *figures: str) -> None:
        sizes = size_text(side["file_bytes"]), size_text(side["memory_bytes"])
        table.add_row(name_of(side), *sizes, *figures, _with_error(side, "perplexity", ".3f"))

    for result in results:
        divergence = _with_error(result["kl_divergence"], "mean", ".4f")
        add(result["model"], divergence, _with_error(result, "equal_first_choices", ".1%"))
    add(results[0]["reference"], "(the reference)", "")
    plain_console().print(table, _scored_line(results[0]), sep="\n")
    for side in (result["model"] for result in results if result["model"]["serving"]):
        say(f"{side['name']} had its weights {rounding_text(side['weights'])}. {side['serving']}")


def name_of(side: Report) -> str:
    rounding = "" if side["weights"] == "keep" else f", {rounding_text(side['weights'])}"
    return printable(side["name"] + rounding)


def _scored_line(report: Report) -> str:
    return (
        f"Scored: {report['tokens']:,} tokens, in the second halves of {report['windows']:,} "
        f"windows of {report['context']:,}."
    )


def _with_error(values: dict[str, float], key: str, style: str) -> str:
    return f"{values[key]:{style}} ± {values[f'{key}_error']:{style}}"


def _total_lines(report: Report) -> list[str]:
    if (total := report["total_bytes"]) is None:
        return []
    verdict = "" if total < report["free_bytes"] else " That is more than is free."
    lines = [f"Total: about {size_text(total)} for a server, and then the cache in use.{verdict}"]
    if drafting := report["draft_layer_bytes"]:
        lines.insert(0, f"Draft layers: about {size_text(drafting)}, unless speculation is off.")
    return lines


def print_inspection(report: Report) -> None:
    table = Table("Layers", "Count", "Scheme", "Bits", "Memory", "Kernel", box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for group in report["layer_groups"]:
        cells = [group[key] for key in ("layers", "count", "scheme", "bits_per_weight")]
        table.add_row(*map(printable, [*cells, size_text(group["bytes"]), group["kernel"]]))
    verdict = "They fit" if report["fits"] else "They do not fit"
    state = report["state_bytes_per_sequence"]
    lines = [
        f"Weights: {size_text(report['weight_bytes'])}. {verdict} in the "
        f"{size_text(report['free_bytes'])} that is free on {report['device']}.",
        f"Cache: {size_text(report['cache_bytes_per_1000_tokens'])} per 1,000 tokens"
        + (f", and {size_text(state)} of state per sequence." if state else "."),
        *_total_lines(report),
        f"Tensor-parallel sizes: {', '.join(map(str, report['tensor_parallel_sizes']))}",
        *filter(None, [report["note"]]),
    ]
    console = plain_console()
    stored = "not quantized" if report["format"] == "none" else f"in the format {report['format']}"
    console.print(printable(f"{report['model_type']}, {stored}"), table)
    console.print(*map(printable, lines), sep="\n")
