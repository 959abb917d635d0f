"""Draw the headline ratios from the file that `python -m benchmarks --json FILE` wrote."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.report import times

# (job, peer): label
HEADLINES = {
    ("center-crop", "dali, indexed"): "Crop and resize\nagainst DALI",
    ("center-crop", "stock, 2 workers"): "Crop and resize\nagainst stock, 2 workers",
    ("build", "stock"): "Cache build\nagainst stock",
    ("rows", "stock"): "Decoded rows\nagainst stock",
    ("rows", "stock, 2 workers"): "Decoded rows\nagainst stock, 2 workers",
    ("rows", "webdataset, 2 workers"): "Decoded rows\nagainst webdataset, 2 workers",
    ("torch", "stock, 2 workers"): "Torch batches\nagainst stock, 2 workers",
    ("arrow", "dali, indexed"): "Arrow batches\nagainst DALI's indexed reader",
    ("image-batches", "dali, indexed"): "Decoded images\nagainst DALI",
}
# From the Okabe-Ito palette, which stays distinct for colour-blind readers.
COLOURS = {
    "photos": "#D55E00",
    "real": "#F0E442",
    "large": "#56B4E9",
    "text": "#0072B2",
    "images": "#E69F00",
    "arrays": "#009E73",
    "audio": "#CC79A7",
}
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)


def headline_ratios(results: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """By label and workload, wherever both sides were measured."""
    seconds = {(r["job"], r["workload"], r["side"]): r["seconds"] for r in results}
    ratios: dict[str, dict[str, float]] = {}
    for (job, peer), label in HEADLINES.items():
        for workload in COLOURS:
            ours, theirs = seconds.get((job, workload, "ours")), seconds.get((job, workload, peer))
            if ours and theirs:
                ratios.setdefault(label, {})[workload] = theirs / ours
    return ratios


def draw(ratios: dict[str, dict[str, float]], caption: str) -> Figure:
    values = [ratio for group in ratios.values() for ratio in group.values()]
    figure = Figure(figsize=(8, 1.6 + 0.2 * (len(values) + len(ratios))), layout="constrained")
    axes = figure.subplots()
    top, centres = 0, []
    for group in ratios.values():
        for y, (workload, ratio) in enumerate(group.items(), start=top):
            # Bars grow from 1x on a log scale, so half as fast mirrors twice as fast.
            axes.barh(y, ratio - 1, left=1, height=0.85, color=COLOURS[workload])
            axes.text(max(ratio, 1) * 1.03, y, times(ratio), va="center", fontsize=9)
        centres.append(top + (len(group) - 1) / 2)
        top += len(group) + 1
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set_xlim(min(1, *values) * 0.9, max(2, *values) * 1.4)
    axes.set_yticks(centres, list(ratios))
    axes.set_ylim(top - 1, -1)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.axvline(1, color="0.2", linewidth=1)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(caption, color="0.4", fontsize=9)
    legend = [Patch(color=colour, label=workload) for workload, colour in COLOURS.items()]
    axes.legend(handles=legend, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    figure.suptitle("How many times as fast webdataset_builder is", fontweight="bold")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE.json")
    parser.add_argument("image", type=Path, metavar="OUT.png")
    args = parser.parse_args()
    document = json.loads(args.results.read_text())
    if not (ratios := headline_ratios(document["results"])):
        sys.exit(f"{args.results} has no headline job with both our time and a peer's.")
    caption = f"Wall time, load call included; log scale\n{document['machine']}"
    draw(ratios, caption).savefig(args.image, dpi=150)


if __name__ == "__main__":
    main()
