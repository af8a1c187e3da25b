"""Charts of speed: panels, each with groups of one bar for each engine."""

from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "lowbit": "#1f6feb",
    "OpenVINO": "#57606a",
    "ik_llama.cpp": "#8c959f",
    "llama.cpp": "#c8d1da",
}

Rates = dict[str, dict[str, dict[str, float]]]  # By panel, then by group, then by engine.


def draw(results: Rates, caption: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowbit", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(results), figsize=(3.4 * len(results), 3.2), layout="constrained", squeeze=False
    )
    for panel, (title, groups) in zip(panels[0], results.items(), strict=True):
        engines = [name for name in COLOURS if name in next(iter(groups.values()))]
        width = 0.85 / len(engines)
        for number, engine in enumerate(engines):
            offset = (number - (len(engines) - 1) / 2) * width
            places = [place + offset for place in range(len(groups))]
            rates = [each[engine] for each in groups.values()]
            bars = panel.bar(places, rates, width, color=COLOURS[engine], label=engine)
            panel.bar_label(bars, fmt="%.0f", fontsize=8)
        panel.set_xticks(range(len(groups)), list(groups))
        panel.set(title=title, yticks=[])
        panel.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(caption)
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
