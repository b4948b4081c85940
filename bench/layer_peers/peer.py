"""The cases of the whole-layer race, and what a peer provides for them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import triton
from torch import Tensor

from problem import Forward, Problem, Step, decoding
from workloads import WORKLOADS, Workload

TRAINING = {load.name: load for load in WORKLOADS if load.gated}
DECODING = {load.name: load for load in map(decoding, (1, 16, 256))}
CASES = TRAINING | DECODING


class Peer:
    """A peer gets ids, scores and weights in the types and layouts that suit it best, converted outside the timing."""

    cases: ClassVar[Sequence[str]]

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # shared by the processes of one race
        self.compiled = False  # whether the jobs have ended; until then a call only warms up, and may give anything

    @classmethod
    def jobs(cls, cases: Sequence[str]) -> list[str]:
        """The arguments of `compile` that these cases need. Each gets a process of its own."""
        return []

    def compile(self, job: str) -> None:
        """Fills the library's disk cache with some candidate configurations, and marks those that ran."""
        raise NotImplementedError

    def retune(self) -> None:
        """Forgets what Triton's autotuners chose, since their keys leave out the number of tokens."""
        raise NotImplementedError

    def training(self, problem: Problem) -> Step:
        """A step that chooses its configurations in its first call."""
        raise NotImplementedError

    def comparable(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """A step's results in grouptile's layouts."""
        return results

    def settings(self) -> dict[str, str]:
        """What the last training step chose for each kernel."""
        raise NotImplementedError

    def decoding(self, problem: Problem) -> dict[str, dict[str, Forward]]:
        """For each entry in the race, its candidates by name. They take int32 ids and float32 scores."""
        raise NotImplementedError


def toy(load: Workload) -> Problem:
    """A small problem that compiles the same GEMM kernels as the workload."""
    return Problem(replace(load, experts=16, rows=512 * load.top))


def restrict(kernel: Any, configs: Sequence[Any]) -> None:
    """Makes a Triton autotuner forget its choice, and choose quickly among `configs`."""
    kernel.configs = list(configs)
    kernel.cache.clear()
    kernel.do_bench = lambda call, quantiles: triton.testing.do_bench(call, warmup=3, rep=15, quantiles=quantiles)
