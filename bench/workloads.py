"""The benchmark's workloads and its stopwatch: one GPU's share of real MoE layers, in bf16."""

import argparse
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Contestant = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    name: str
    experts: int  # on this GPU
    hidden: int
    ffn: int
    rows: int  # routed tokens, summed over experts
    top: int  # how many experts a token chooses
    gated: bool  # SwiGLU, else squared ReLU
    skew: float = 0.3  # sigma of the experts' log-normal popularity

    @property
    def tokens(self) -> int:
        """In a race of whole layers, where each token finds all the experts that it chooses on this GPU."""
        return self.rows // self.top

    @property
    def fc1_width(self) -> int:
        return self.ffn * (2 if self.gated else 1)

    def ends(self, seed: int = 0) -> torch.Tensor:
        """Each group's end row, as `torch._grouped_mm` takes it. Nothing is padded."""
        generator = torch.Generator().manual_seed(seed)
        popularity = (self.skew * torch.randn(self.experts, generator=generator)).exp()
        chosen = torch.multinomial(popularity, self.rows, replacement=True, generator=generator)
        return torch.bincount(chosen, minlength=self.experts).cumsum(0).int()


WORKLOADS = [
    Workload("mixtral", 8, 4096, 14336, 16384, 2, True),
    Workload("deepseek-v3", 32, 7168, 2048, 32768, 8, True),
    Workload("gpt-oss", 32, 2880, 2880, 32768, 4, True),
    Workload("olmoe", 64, 2048, 1024, 65536, 8, True),
    Workload("qwen3-30b", 128, 2048, 768, 65536, 8, True),
    Workload("qwen3-skewed", 128, 2048, 768, 32768, 8, True, skew=1.5),
    Workload("nemotron-nano", 128, 2688, 1856, 49152, 6, False),
]
NAMED = {load.name: load for load in WORKLOADS}


def race(contestants: Mapping[str, Contestant], total_ms: float = 1000.0) -> dict[str, float]:
    """Mean milliseconds per call, with the contestants taking turns one call at a time.

    The card runs at its power limit, and its clock follows the load with a lag. Timed one after
    another, a kernel gains or loses over 10% by what ran before it; shuffled call by call, all
    share one clock, and the same kernel entered twice agrees within 1%.
    """

    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def rounds(count: int) -> dict[str, list[float]]:
        laps: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in contestants}
        order, previous = list(contestants), mark()
        for _ in range(count):
            shuffle(order)
            for name in order:
                contestants[name]()
                laps[name].append((previous, previous := mark()))
        torch.cuda.synchronize()
        return {name: [start.elapsed_time(stop) for start, stop in pairs] for name, pairs in laps.items()}

    shuffle = random.Random(0).shuffle
    rounds(1)  # compiles and allocates
    count = max(8, round(total_ms / sum(times[-1] for times in rounds(2).values())))
    return {name: statistics.mean(times[count // 4 :]) for name, times in rounds(count).items()}


def require_gpu(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.exit(1, "the benchmark needs a Hopper GPU, and PyTorch finds no GPU\n")
