"""The README's chart: a panel for each workload, and a group of bars for each file."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.serving.workloads import Workload

COLOURS = {"lowbit": "#1f6feb", "ik_llama.cpp": "#8c959f", "llama.cpp": "#c8d1da"}

Medians = dict[Workload, dict[str, dict[str, float]]]  # By file, then by engine.


def draw(medians: Medians, caption: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowbit", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(medians), figsize=(3.4 * len(medians), 3.2), layout="constrained", squeeze=False
    )
    for panel, (workload, files) in zip(panels[0], medians.items(), strict=True):
        engines = [name for name in COLOURS if name in next(iter(files.values()))]
        width = 0.85 / len(engines)
        for number, engine in enumerate(engines):
            offset = (number - (len(engines) - 1) / 2) * width
            places = [place + offset for place in range(len(files))]
            rates = [each[engine] for each in files.values()]
            bars = panel.bar(places, rates, width, color=COLOURS[engine], label=engine)
            panel.bar_label(bars, fmt="%.0f", fontsize=8)
        panel.set_xticks(range(len(files)), [name.upper() for name in files])
        panel.set(title=workload.title, yticks=[])
        panel.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(caption)
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
