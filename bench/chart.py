"""Draws the race that `gemms.py --json` recorded: grouptile's speed and PyTorch's, over quack's, for every cell."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

# Each series is the fastest of some contestants, and has a colour.
SERIES = {"grouptile": (["grouptile"], "#1f6feb"), "PyTorch": (["eager", "compiled"], "#a0a7b0")}


def draw(records: list[dict[str, Any]], title: str) -> Figure:
    kernels = list(dict.fromkeys(record["kernel"] for record in records))
    figure = Figure(figsize=(10, 3), layout="constrained")
    [row] = figure.subplots(1, len(kernels), sharex=True, sharey=True, squeeze=False)
    for axes, kernel in zip(row, kernels):
        cells = {record["workload"]: record["ms"] for record in records if record["kernel"] == kernel}
        for label, (names, colour) in SERIES.items():
            ratios = [ms["quack"] / min(ms[name] for name in names if name in ms) for ms in cells.values()]
            axes.barh(list(cells), [ratio - 1 for ratio in ratios], 0.6, left=1, color=colour, label=label)
        axes.axvline(1, color="black", linewidth=0.8, label="quack")
        axes.set_title(kernel)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    row[0].invert_yaxis()
    figure.suptitle(title)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="from gemms.py --json")
    parser.add_argument("chart", type=Path, help="the picture to write, such as docs/speed.png")
    arguments = parser.parse_args()
    records = json.loads(arguments.records.read_text())
    if not records or any("quack" not in record["ms"] for record in records):
        parser.error(f"{arguments.records} has cells without quack, which the chart measures against")
    matplotlib.rcParams["font.size"] = 9
    title = f"Speed over quack's best configuration, with determinism on ({records[0]['card']})"
    draw(records, title).savefig(arguments.chart, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
