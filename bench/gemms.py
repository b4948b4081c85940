"""Races grouptile against its peers on the six GEMMs of a training step, for each workload."""

import argparse
import json
import os
import statistics
from typing import Any

import torch

import entry
import grouptile as gt
import peers
from workloads import WORKLOADS, race, require_gpu


def summarise(records: list[dict[str, Any]], ours: str) -> None:
    """grouptile's speed over each rival's: the geometric mean and the worst cell."""
    rivals = {"quack": ["quack"], "PyTorch's best": ["eager", "compiled"]}
    for kernels in (["fc1", "fc2"], *([kernel] for kernel in peers.KERNELS), peers.KERNELS):
        cells, line = [record["ms"] for record in records if record["kernel"] in kernels], ""
        for rival, names in rivals.items():
            raced = [ms for ms in cells if names[0] in ms]
            if ratios := [min(ms[name] for name in names if name in ms) / ms[ours] for ms in raced]:
                line += f"  over {rival} {statistics.geometric_mean(ratios):.3f}x (worst {min(ratios):.3f}x)"
        if line:
            print(f"{' '.join(kernels):24}{ours:10}{len(cells):3} cells{line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE", help="writes a record for each cell")
    parser.add_argument("--kernels", nargs="+", choices=peers.KERNELS, default=peers.KERNELS)
    parser.add_argument(
        "--tuned", action="store_true", help="also enters the schedule that `gt.tune` finds for each cell"
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="by default, all")
    arguments = parser.parse_args()
    known = [load.name for load in WORKLOADS]
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no workload {min(unknown)}; the choices are {', '.join(known)}")
    require_gpu(parser)

    os.environ["GROUPTILE_TUNED"] = "0"  # or a remembered schedule would stand in for the default
    peers.precompile_all()
    card = torch.cuda.get_device_name()
    print(card, "torch", torch.__version__, "| ms (TFLOP/s)")
    records = []
    for load in WORKLOADS:
        if arguments.names and load.name not in arguments.names:
            continue
        layer = peers.Layer(load)
        torch._dynamo.reset()
        for kernel in arguments.kernels:
            a, b = layer.operands(kernel)
            flop = 2 * a.numel() * b.shape[-1]
            ours = {"grouptile": entry.grouptile(layer, kernel)}
            if arguments.tuned:
                [tuned] = gt.tune(ours["grouptile"], remember=False, quiet=True)
                ours["tuned"] = entry.grouptile(layer, kernel, tuned.schedule)
            times = race(peers.contestants(layer, kernel) | ours)
            records.append({"card": card, "workload": load.name, "kernel": kernel, "flop": flop, "ms": times})
            cells = "  ".join(f"{name} {ms:.3f} ({flop / ms / 1e9:.0f})" for name, ms in times.items())
            print(f"{load.name:14}{kernel:5}{cells}  {layer.quack_config}", flush=True)
        if arguments.json:
            with open(arguments.json, "w") as file:
                json.dump(records, file, indent=1)
    for name in ["grouptile", "tuned"] if arguments.tuned else ["grouptile"]:
        summarise(records, name)


if __name__ == "__main__":
    main()
