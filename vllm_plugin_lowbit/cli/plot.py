"""The picture of `lowbit compare --plot`."""

import os
from collections.abc import Callable
from pathlib import Path

from vllm_plugin_lowbit.cli.reports import Report, name_of

SUFFIXES = (".png", ".svg", ".pdf")


def plotter(file: Path) -> Callable[[list[Report]], None]:
    if file.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot {file} must end in one of: {', '.join(SUFFIXES)}.")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"--plot {file} cannot be written. Check that its folder exists.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib. Run: pip install matplotlib") from None

    def draw(results: list[Report]) -> None:
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        points = [
            axes.errorbar(
                result["model"]["memory_bytes"] / 2**20,
                result["kl_divergence"]["mean"],
                result["kl_divergence"]["mean_error"],
                fmt="o",
            )
            for result in results
        ]
        legend = axes.legend(points, [name_of(result["model"]) for result in results])
        title = axes.set_title(f"Against {name_of(results[0]['reference'])}")
        for text in (title, *legend.get_texts()):
            text.set_parse_math(False)
        axes.set(xlabel="Weights in memory, MiB", ylabel="KL divergence, mean", ylim=(0, None))
        figure.savefig(file)

    return draw
