"""Races `gt.moe` against one peer on one case, and checks that their results agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layer_peers import Peer
from layer_records import TOLERANCE, Kernel, Record
from problem import BATCHES, Forward, Problem, difference, peak_mib
from workloads import Contestant, race

Batches = Sequence[tuple[Tensor, Tensor, Tensor]]

BANDWIDTH = 3.19e6  # bytes a microsecond, as small.py measures it


@dataclass
class Result:
    """A record, and what it timed. Profiling slows later launches, so it waits until every race has run."""

    record: Record
    ours: Contestant
    theirs: Contestant
    calls: int = 1  # of the layer, in one call of a contestant

    def profile(self) -> None:
        self.record.our_kernels, self.record.their_kernels = self.kernels(self.ours), self.kernels(self.theirs)

    def kernels(self, contestant: Contestant) -> list[Kernel]:
        """The launches of the contestant's last call of the layer. Copies and fills count too."""
        contestant()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
            contestant()
            torch.cuda.synchronize()
        events: list[Any] = [event for event in trace.events() or [] if event.device_type.name == "CUDA"]
        events = sorted(events, key=lambda event: event.time_range.start)[-(len(events) // self.calls) :]
        began = events[0].time_range.start
        return [Kernel(e.name[:120], round(e.time_range.start - began, 1), round(e.device_time, 1)) for e in events]


class Graph:
    """A CUDA graph of one forward pass for each batch. It keeps alive all that it reads."""

    def __init__(self, forward: Forward, batches: Batches) -> None:
        self.forward, self.batches, self.graph = forward, batches, torch.cuda.CUDAGraph()
        for batch in batches:
            forward(*batch)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` also empties the allocator, which is slow
            self.graph.capture_begin()
            try:
                self.outputs = [forward(*batch) for batch in batches]
            finally:
                self.graph.capture_end()
        self()
        torch.cuda.synchronize()

    def __call__(self) -> None:
        self.graph.replay()


def training(name: str, peer: Peer, problem: Problem) -> list[Result]:
    ours, theirs = problem.step(problem.ours), peer.training(problem)
    expected, got = ours(), theirs()
    if not peer.compiled:
        return []
    record = Record(problem.load.name, name, difference=difference(peer.comparable(got), expected))
    record.settings, record.their_bits_repeat = peer.settings(), all(map(torch.equal, got, theirs()))
    del expected, got
    ms = race({"ours": ours, "theirs": theirs}, 1500)
    record.our_us, record.their_us = 1e3 * ms["ours"], 1e3 * ms["theirs"]
    record.our_peak_mib, record.their_peak_mib = peak_mib(ours), peak_mib(theirs)
    return [Result(record, ours, theirs)]


@torch.no_grad()
def decoding(peer: Peer, problem: Problem) -> list[Result]:
    batches, entries = problem.batches(), peer.decoding(problem)
    converted = [(tokens, ids.int(), weights.float()) for tokens, ids, weights in problem.batches()]
    if not peer.compiled:
        problem.ours(*batches[0])
        for forward in next(iter(entries.values())).values():
            forward(*converted[0])
        return []

    ours, results = Graph(problem.ours, batches), {}
    for entry, candidates in entries.items():
        graphs = {label: Graph(forward, converted) for label, forward in candidates.items()}
        differences = {label: difference(graph.outputs, ours.outputs) for label, graph in graphs.items()}
        right = {label: graph for label, graph in graphs.items() if differences[label] <= TOLERANCE}
        trial = race(right or graphs, 200)
        best = min(trial, key=trial.__getitem__)
        record = Record(problem.load.name, entry, difference=differences[best])
        record.settings = {"layer": f"{best} of {len(trial)}"}
        results[entry] = Result(record, ours, graphs[best], BATCHES)

    ms = race({"ours": ours} | {entry: result.theirs for entry, result in results.items()}, 500)
    experts = sum(len(ids.unique()) for _, ids, _ in batches) / BATCHES
    for entry, result in results.items():
        result.record.our_us, result.record.their_us = 1e3 * ms["ours"] / BATCHES, 1e3 * ms[entry] / BATCHES
        result.record.reading_us = experts * (problem.w1[0].nbytes + problem.w2[0].nbytes) / BANDWIDTH
    return list(results.values())
