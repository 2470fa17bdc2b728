#!/usr/bin/env python3
"""Draws docs/speed-ups.svg from the table of times in docs/benchmarks.md. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
PANELS = {
    "CUDA, over the best CUDA peer": ("CUDA bf16", "Best CUDA peer"),
    "wgpu, over the best portable peer": ("wgpu f16", "Best portable peer"),
}


def read_times() -> list[dict[str, str]]:
    section = (DOCS / "benchmarks.md").read_text().split("## Times")[1].split("\n## ")[0]
    table = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip(" `").replace(",", "") for cell in line] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_times()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tilefold", "font.size": 9})
    figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 7), sharey=True, layout="constrained")
    for panel, (title, (ours, theirs)) in zip(panels, PANELS.items(), strict=True):
        gains = {n: float(row[theirs]) / float(row[ours]) for n, row in enumerate(rows) if row[theirs]}
        colours = ["#2b7bba" if gain >= 0.995 else "#d95f02" for gain in gains.values()]
        panel.bar_label(panel.barh(list(gains), list(gains.values()), color=colours), fmt="%.2f", padding=2)
        panel.axvline(1, color="#444444", linewidth=0.8)
        panel.set(title=title, xlim=(0, 1.12 * max(gains.values())), xlabel="times as fast")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.savefig(DOCS / "speed-ups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
