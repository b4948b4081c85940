"""Draws the README's chart: the whole layer against SonicMoE and vLLM's kernel, and each GEMM against quack."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import StrMethodFormatter

from layer_records import Record, load

BLUE, GREY = "#1f6feb", "#a0a7b0"
# Each series is the fastest of some contestants, and has a colour.
SERIES = {"grouptile": (["grouptile"], BLUE), "PyTorch": (["eager", "compiled"], GREY)}
# Of vLLM's two entries, the chart takes the faster, whose sort is not timed.
PANELS = {
    "Forward and backward, over SonicMoE": ("sonic", False),
    "Decoding Qwen3-30B, over vLLM's kernel": ("vllm, sort untimed", True),
}


def bars(axes: Axes, speeds: Mapping[str, float], colour: str, label: str) -> BarContainer:
    return axes.barh(list(speeds), [speed - 1 for speed in speeds.values()], 0.6, left=1, color=colour, label=label)


def frame(axes: Axes, title: str, peer: str) -> None:
    axes.axvline(1, color="black", linewidth=0.8, label=peer)
    axes.set_title(title)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.yaxis.set_inverted(True)


def panel(records: Sequence[Record], peer: str, decoding: bool) -> list[Record]:
    return [record for record in records if record.peer == peer and record.case.startswith("decode-") == decoding]


def label(case: str) -> str:
    tokens = case.removeprefix("decode-")
    return case if tokens == case else "1 token" if tokens == "1" else f"{tokens} tokens"


def draw_layers(figure: SubFigure, records: Sequence[Record]) -> None:
    [row] = figure.subplots(1, len(PANELS), sharex=True, squeeze=False)
    for axes, (title, (peer, decoding)) in zip(row, PANELS.items()):
        speeds = {label(record.case): record.speed for record in panel(records, peer, decoding)}
        axes.bar_label(bars(axes, speeds, BLUE, "grouptile"), [f"{speed:.2f}x" for speed in speeds.values()], padding=3)
        axes.use_sticky_edges = False
        axes.margins(x=0.12)
        frame(axes, title, peer)
    figure.suptitle(f"The speed of a whole layer, with determinism on ({records[0].card})", fontweight="bold")


def draw_gemms(figure: SubFigure, records: Sequence[Mapping[str, Any]]) -> None:
    kernels = list(dict.fromkeys(record["kernel"] for record in records))
    [row] = figure.subplots(1, len(kernels), sharex=True, sharey=True, squeeze=False)
    for axes, kernel in zip(row, kernels):
        cells = {record["workload"]: record["ms"] for record in records if record["kernel"] == kernel}
        for series, (names, colour) in SERIES.items():
            speeds = {cell: ms["quack"] / min(ms[name] for name in names if name in ms) for cell, ms in cells.items()}
            bars(axes, speeds, colour, series)
        frame(axes, kernel, "quack")
    figure.suptitle(f"The speed of each GEMM over quack's best configuration ({records[0]['card']})", fontweight="bold")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=Path, help="from layers.py --json")
    parser.add_argument("gemms", type=Path, help="from gemms.py --json")
    parser.add_argument("chart", type=Path, help="the picture to write, such as docs/speed.png")
    arguments = parser.parse_args()
    panels = [panel(load(arguments.layers), peer, decoding) for peer, decoding in PANELS.values()]
    layers, gemms = [record for records in panels for record in records], json.loads(arguments.gemms.read_text())
    if not all(panels):
        parser.error(f"{arguments.layers} needs both training against sonic and decoding against vllm")
    if invalid := [record.case for record in layers if not record.valid]:
        parser.error(f"in {arguments.layers}, these cases failed or gave wrong results: {', '.join(invalid)}")
    if not gemms or any("quack" not in record["ms"] for record in gemms):
        parser.error(f"{arguments.gemms} has cells without quack, which the chart measures against")
    matplotlib.rcParams["font.size"] = 9
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=(5, 6))
    draw_layers(figure.add_subfigure(grid[0]), layers)
    draw_gemms(figure.add_subfigure(grid[1]), gemms)
    figure.savefig(arguments.chart, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
