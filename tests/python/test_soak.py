"""Thousands of random launches from several threads and streams, with a guard band round every buffer.

The native library is called directly, on slices of an arena, so that outputs and workspaces are guarded too.
"""

import ctypes
import gc
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from activations import EXAMPLES

import grouptile as gt
from grouptile import _native

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = (BF16, F16, F32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MIB = 1 << 20
THREADS, ARENA, GUARD, POOL = 4, 64 * MIB, 1024, 4 * MIB

# These bytes are NaN in every float type, so a guard that is read shows as well as one that is written.
POISON = 0xFF


class Kind(NamedTuple):
    """One compiled kernel. Everything else about a launch is drawn at random."""

    form: str
    program: _native.Program
    kernel: str
    dtype: torch.dtype = BF16
    pairs: str = "halves"
    deterministic: bool | None = None
    accumulates: bool = False


def kinds():
    linear, swiglu = _native.Program.linear(), _native.Program.built_in("swiglu")
    statistics, starrelu = (_native.Program.load(EXAMPLES / f"{name}.gt", None) for name in ("statistics", "starrelu"))
    return [
        Kind("linear", linear, "dx"),
        Kind("linear", linear.for_kernel("fc2"), "fc2"),
        Kind("linear", swiglu.keeping_product(), "fc1"),
        Kind("linear", _native.Program.built_in("clamped_swiglu"), "fc1", F16, "interleave:1"),
        Kind("linear", statistics, "fc1", F16),
        Kind("linear", swiglu.for_kernel("dact"), "dact"),
        Kind("linear", starrelu.for_kernel("dact"), "dact", deterministic=False),
        Kind("apply", swiglu.backward()[0], "dact"),
        Kind("wgrad", linear, "dw1"),
        Kind("wgrad", linear, "dw2", F16, accumulates=True),
    ]


class Buffer(NamedTuple):
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def end(self):
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def flat(self, arena):
        return arena[self.start : self.end].view(self.dtype)

    def described(self, arena, transposed=False):
        shape = list(self.shape)
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if transposed:
            shape[1:], strides[1:] = shape[:0:-1], strides[:0:-1]
        return arena.data_ptr() + self.start, DTYPES.index(self.dtype), shape, strides


class Launch:
    """A random problem, and where its buffers lie in an arena."""

    def __init__(self, seed, kinds, most_rows):
        self.seed, self.end = seed, GUARD
        rng = self.rng = random.Random(seed)
        kind = self.kind = rng.choice(kinds)
        rows = int(most_rows ** rng.random()) if rng.random() < 0.98 else 0
        k, cols = (rng.randint(2, 200) if rng.random() < 0.2 else 8 * rng.randint(1, 36) for _ in range(2))
        groups = min(int(200 ** rng.random()), POOL // (4 * k * cols))
        self.terms = rows * cols

        # Repeated ends make empty groups, and the last end may leave rows in no group.
        ends = sorted(rng.choices([rng.randint(0, rows) for _ in range(groups)], k=groups))
        self.ends = [*ends[:-1], rows] if rng.random() < 0.7 else ends
        self.offs = self.place(torch.int32 if rng.random() < 0.9 else torch.int64, groups)

        extents = {"row": rows, "group": groups, "col": cols, "2*col": 2 * cols}
        (_, product), *inputs = ((name, axes.strip("[]").split(", ")) for name, axes in kind.program.inputs)
        n = extents[product[1]]
        self.transposed = kind.form == "linear" and kind.kernel in ("dact", "dx")
        shapes = {
            "linear": [(rows, k), (groups, k, n) if self.transposed else (groups, n, k)],
            "wgrad": [(rows, n), (rows, k)],
            "apply": [(rows, n)],
        }
        self.operands = [self.place(kind.dtype, *shape, may_be_odd=True) for shape in shapes[kind.form]]
        self.numbers = [(name, rng.randint(1, 8) / 4) for name, axes in inputs if axes == [""]]
        self.inputs = {
            name: self.place(kind.dtype if "col" in axes[-1] else F32, *map(extents.get, axes), may_be_odd=True)
            for name, axes in inputs
            if axes != [""]
        }
        if kind.accumulates:
            self.inputs["onto"] = self.place(F32, groups, n, k)

    def __repr__(self):
        shapes = [operand.shape for operand in self.operands]
        return f"launch {self.seed}, {self.kind.program.name}.{self.kind.kernel} of {shapes} with ends {self.ends}"

    def place(self, dtype, *shape, may_be_odd=False):
        shift = dtype.itemsize if may_be_odd and self.rng.random() < 0.05 else 0
        buffer = Buffer(-(-self.end // 256) * 256 + shift, dtype, shape)
        self.end = buffer.end + GUARD
        assert self.end <= ARENA
        return buffer

    def prepare(self, arena):
        kind = self.kind
        first, second = self.operands[0].described(arena), None
        if kind.form != "apply":
            second = self.operands[1].described(arena, self.transposed)
        return _native.prepare(
            kind.form,
            kind.program,
            (first, second, self.offs.described(arena)),
            [(name, buffer.described(arena)) for name, buffer in self.inputs.items()],
            self.numbers,
            [("dw", DTYPES.index(F32))] if kind.accumulates else [],
            (kind.pairs, kind.deterministic, False, None, kind.kernel),
            arena.device.index,
        )


class Worker:
    """A stream with an arena. It waits for the stream only at a sample, and at the end of a run."""

    def __init__(self, device, stream, pools, most_rows):
        self.stream, self.pools, self.most_rows, self.kinds = stream, pools, most_rows, kinds()
        self.arena, self.before = (torch.empty(ARENA, dtype=torch.uint8, device=device) for _ in range(2))
        self.differs = torch.empty(ARENA, dtype=torch.bool, device=device)
        self.keys, self.samples = set(), 0

    def run(self, seeds, sample_every):
        with torch.cuda.stream(self.stream):
            # For each launch: whether it changed a byte that is not its own, and which outputs hold a NaN.
            faults = torch.zeros(len(seeds), 8, dtype=torch.bool, device=self.arena.device)
            for index, seed in enumerate(seeds):
                self.launch(Launch(seed, self.kinds, self.most_rows), faults[index], index % sample_every == 0)
            for index, fault in faults.nonzero().tolist():
                what = f"left NaN in output {fault - 1}" if fault else "changed a guard band or an input"
                raise AssertionError(f"{Launch(seeds[index], self.kinds, self.most_rows)} {what}")

    def launch(self, launch, faults, is_sample):
        arena = self.arena
        prepared = launch.prepare(arena)
        self.keys.update(key for _, _, key, _ in prepared.kernels)
        outputs = [launch.place(DTYPES[code], *shape) for shape, code in prepared.outputs]
        workspace = launch.place(torch.uint8, prepared.workspace)
        used, before = arena[: launch.end], self.before[: launch.end]

        used.fill_(POISON)
        launch.offs.flat(arena).copy_(torch.tensor(launch.ends, dtype=launch.offs.dtype), non_blocking=True)
        for buffer in (*launch.operands, *launch.inputs.values()):
            count = math.prod(buffer.shape)
            start = launch.rng.randint(0, POOL - count)
            buffer.flat(arena).copy_(self.pools[buffer.dtype][start : start + count])
        before.copy_(used)

        self.enqueue(prepared, outputs, workspace)
        if is_sample:
            self.compare(launch, outputs, before.to("cpu", copy=True))
        for index, output in enumerate(outputs):
            values = output.flat(arena)
            torch.any(torch.ne(values, values, out=self.differs[: len(values)]), 0, out=faults[1 + index])
        for buffer in (*outputs, workspace):
            arena[buffer.start : buffer.end].fill_(POISON)
        torch.any(torch.ne(used, before, out=self.differs[: launch.end]), 0, out=faults[0])

    def enqueue(self, prepared, outputs, workspace):
        base, stream = self.arena.data_ptr(), self.stream.cuda_stream if self.stream else 0
        prepared.run([base + output.start for output in outputs], base + workspace.start, stream)

    def compare(self, launch, outputs, host):
        """Runs the same launch through the CPU reference, in a copy of the arena."""
        launch.prepare(host).run([host.data_ptr() + output.start for output in outputs], 0, 0)
        for index, output in enumerate(outputs):
            is_total = output.dtype == F32 and launch.kind.form != "wgrad"
            torch.testing.assert_close(
                output.flat(self.arena).cpu().double(),
                output.flat(host).double(),
                rtol=max(torch.finfo(output.dtype).eps, 1e-5),
                atol=1e-4 + is_total * 2e-5 * math.sqrt(launch.terms),
                msg=lambda text, index=index: f"{launch}, output {index}: {text}",
            )
        self.samples += 1


def hire(device, most_rows, worker=Worker):
    # On a grid of eighths, every product is exact in float32.
    grid = torch.randint(-4, 5, (POOL,), generator=torch.Generator().manual_seed(0)) / 8
    pools = {dtype: grid.to(device, dtype) for dtype in (BF16, F16, F32)}
    streams = [None] * THREADS
    if device == "cuda":
        streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in streams[1:])]
        torch.cuda.synchronize()
    return [worker(device, stream, pools, most_rows) for stream in streams]


def soak(threads, workers, seeds, sample_every):
    runs = [threads.submit(worker.run, seeds[at::THREADS], sample_every) for at, worker in enumerate(workers)]
    for run in runs:
        run.result()


def keep_no_freed_memory():
    """glibc raises both thresholds as large blocks are freed, and then keeps up to 64 MiB for each thread."""
    trim_threshold, mmap_threshold = -1, -3
    assert all(ctypes.CDLL(None).mallopt(threshold, MIB) for threshold in (trim_threshold, mmap_threshold))


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def memory():
    """Resident and allocated bytes on the host, bytes in PyTorch's device tensors, and device bytes outside those."""
    gt.synchronize()
    torch.cuda.synchronize()
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = Heap
    libc.malloc_trim(0)
    heap = libc.mallinfo2()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info()
    return (
        resident,
        heap.uordblks + heap.hblkhd,
        torch.cuda.memory_allocated(),
        total - free - torch.cuda.memory_reserved(),
    )


@pytest.mark.gpu
def test_20000_launches_give_no_wrong_value_touch_no_guard_and_leak_nothing(monkeypatch):
    # Each of the reference's threads would leave free memory resident, in an arena that glibc does not trim.
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    keep_no_freed_memory()
    workers = hire("cuda", most_rows=3000)
    with ThreadPoolExecutor(THREADS) as threads:
        soak(threads, workers, range(4000), sample_every=100)
        warm = memory()
        soak(threads, workers, range(4000, 20_000), sample_every=100)
        host, heap, tensors, device = (after - before for before, after in zip(warm, memory()))
    kernels, samples = set().union(*(worker.keys for worker in workers)), sum(worker.samples for worker in workers)
    print(f"{len(kernels)} kernels, {samples} samples; bytes grown: {host=}, {heap=}, {tensors=}, {device=}")
    assert len(kernels) <= len(kinds()) + 2  # and the two helpers
    assert host < 16 * MIB
    assert heap < 2 * MIB
    assert tensors <= 0
    # The card's free memory is also that of other processes.
    assert device <= 2 * MIB or "PYTEST_XDIST_WORKER" in os.environ


def test_the_soak_runs_on_the_cpu():
    workers = hire("cpu", most_rows=60)
    assert len({Launch(seed, workers[0].kinds, 60).kind for seed in range(60)}) == len(kinds())
    with ThreadPoolExecutor(THREADS) as threads:
        soak(threads, workers, range(60), sample_every=3)


@pytest.mark.parametrize(
    ("offset", "byte", "complaint"),
    [(0, 0, "changed a guard band"), (-1, 0x55, "output 0: ")],
    ids=["past the end", "the last element"],
)
def test_the_soak_notices_a_stray_write(offset, byte, complaint):
    class Stray(Worker):
        def enqueue(self, prepared, outputs, workspace):
            super().enqueue(prepared, outputs, workspace)
            self.arena[outputs[0].end + offset] = byte

    with pytest.raises(AssertionError, match=complaint):
        hire("cpu", most_rows=20, worker=Stray)[0].run(range(3), sample_every=1)
