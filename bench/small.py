"""Small batches, as in decoding: 1 to 32 rows a group, where the limit is the time to read the weights once."""

import argparse
from dataclasses import replace

import torch

import entry
import peers
from workloads import WORKLOADS, Contestant, Workload, race, require_gpu

ROWS = (1, 8, 32)


def small(load: Workload, rows: int) -> peers.Layer:
    """The same experts, each with `rows` rows."""
    layer = peers.Layer(replace(load, rows=rows * load.experts))
    layer.ends = rows * torch.arange(1, load.experts + 1, dtype=torch.int32, device="cuda")
    return layer


def readers(memory: torch.Tensor) -> dict[str, Contestant]:
    """The card's read bandwidth is that of the fastest of these."""
    return {
        "sum": memory.sum,
        "rows": lambda: memory.view(-1, 1 << 14).sum(1),
        "dot": lambda: torch.dot(*memory.chunk(2)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "| share of the read bandwidth, speed over PyTorch")
    memory = torch.randn(1 << 29, device="cuda")
    for load in WORKLOADS:
        for rows in ROWS:
            layer, line = small(load, rows), f"{load.name:14}{rows:3} rows"
            for kernel, weights in (("fc1", layer.w1), ("fc2", layer.w2)):
                entries = {"grouptile": entry.grouptile(layer, kernel), "torch": peers.torch_peer(layer, kernel)}
                ms = race(entries | readers(memory), 100)
                bandwidth = memory.nbytes / min(ms[name] for name in readers(memory))
                share = weights.nbytes / ms["grouptile"] / bandwidth
                line += f"  {kernel} {share:.1%} of {bandwidth / 1e9:.2f} TB/s, {ms['torch'] / ms['grouptile']:.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
