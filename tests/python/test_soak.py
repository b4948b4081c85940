"""Thousands of random launches from several threads and streams, with a guard band round every buffer.

Programs take all of their memory from an arena, so that results, temporaries and workspaces are guarded too.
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
from grouptile._epilogue import LINEAR
from grouptile._runtime.layer import Options, Request, layer_for

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MIB = 1 << 20
THREADS, ARENA, GUARD, POOL = 4, 64 * MIB, 1024, 4 * MIB

# These bytes are NaN in every float type, so a guard that is read shows as well as one that is written.
POISON = 0xFF


class Kind(NamedTuple):
    """One program. Everything else about a launch is drawn at random."""

    operation: str
    act: gt.Epilogue
    dtype: torch.dtype = BF16
    options: Options = Options()
    wanted: tuple[tuple[str, torch.dtype], ...] = ()
    direction: str = "inference"


def kinds():
    statistics, starrelu = (gt.Epilogue.load(EXAMPLES / f"{name}.gt") for name in ("statistics", "starrelu"))
    of_swiglu = (("product", BF16), ("h", BF16), ("prob", F32), ("act.bias", F32))
    of_starrelu = (("product", BF16), ("act.scale", F32), ("act.shift", F32))
    return [
        Kind("dx", LINEAR),
        Kind("fc2", LINEAR),
        Kind("fc1", gt.swiglu, direction="training"),
        Kind("grouped_linear", gt.clamped_swiglu, F16, Options("interleave:1")),
        Kind("grouped_linear", statistics, F16),
        Kind("dact", gt.swiglu, wanted=of_swiglu),
        Kind("dact", starrelu, options=Options(deterministic=False), wanted=of_starrelu),
        Kind("apply", gt.swiglu.grad()),
        Kind("dw1", LINEAR, wanted=(("w", BF16),)),
        Kind("dw2", LINEAR, F16, wanted=(("w", F32),)),
        Kind("moe", gt.relu, direction="training"),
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

    def tensor(self, arena):
        return self.flat(arena).view(self.shape)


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
        self.buffers = {}
        self.numbers = {}
        self.fill(rows, groups, k, cols)
        if kind.operation == "moe":
            self.given = {"topk_ids": [rng.randint(-1, groups) for _ in range(2 * (rows // 2))]}
            self.buffers["topk_ids"] = self.place(torch.int64, rows // 2, 2)
        else:
            self.given = {"offs": self.ends}
            self.buffers["offs"] = self.place(torch.int32 if rng.random() < 0.9 else torch.int64, groups)

    def fill(self, rows, groups, k, cols):
        kind, extents = self.kind, {"row": rows, "group": groups, "col": cols, "2*col": 2 * cols}
        (_, product), *inputs = kind.act._input_axes.items()
        n = extents[product[1]]
        shapes = {
            "grouped_linear": {"x": (rows, k), "w": (groups, n, k)},
            "apply": {"c": (rows, n)},
            "fc1": {"x": (rows, k), "w1": (groups, n, k)},
            "fc2": {"h": (rows, k), "w2": (groups, n, k), "bias2": (groups, n), "prob": (rows,)},
            "dact": {"dy": (rows, k), "w2": (groups, k, cols), "product": (rows, n), "prob": (rows,)},
            "dx": {"dc": (rows, k), "w1": (groups, k, n)},
            "dw1": {"dc": (rows, n), "x": (rows, k)},
            "dw2": {"dy": (rows, n), "h": (rows, k)},
            "moe": {
                "tokens": (rows // 2, k),
                "w1": (groups, n, k),
                "w2": (groups, k, n),
                "topk_weights": (rows // 2, 2),
            },
        }[kind.operation]
        for name, axes in inputs if kind.operation != "moe" else ():
            if not axes:
                self.numbers[f"act.{name}"] = self.rng.randint(1, 8) / 4
            elif name not in shapes:
                shapes[f"act.{name}"] = tuple(map(extents.get, axes))
        for name, shape in shapes.items():
            self.buffers[name] = self.place(kind.dtype if len(shape) > 1 else F32, *shape, may_be_odd=True)
        if kind.operation == "dw2":
            self.buffers["w.onto"] = self.place(F32, groups, n, k)

    def __repr__(self):
        shapes = {name: buffer.shape for name, buffer in self.buffers.items()}
        return f"launch {self.seed}, {self.kind.act.name}.{self.kind.operation} of {shapes} with {self.given}"

    def place(self, dtype, *shape, may_be_odd=False):
        shift = dtype.itemsize if may_be_odd and self.rng.random() < 0.05 else 0
        buffer = Buffer(-(-self.end // 256) * 256 + shift, dtype, shape)
        self.end = buffer.end + GUARD
        assert self.end <= ARENA
        return buffer

    def run(self, arena, allocate, observer=None):
        kind, arguments = self.kind, {name: buffer.tensor(arena) for name, buffer in self.buffers.items()}
        request = Request(kind.direction, [(name, dtype, False) for name, dtype in kind.wanted])
        native = layer_for(kind.operation, kind.act, kind.options).native
        return native.run(
            request, arguments | self.numbers, arena.device, arena.device.index, False, False, allocate, observer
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
            faults = torch.zeros(len(seeds), 10, dtype=torch.bool, device=self.arena.device)
            for index, seed in enumerate(seeds):
                self.launch(Launch(seed, self.kinds, self.most_rows), faults[index], index % sample_every == 0)
            for index, fault in faults.nonzero().tolist():
                what = f"left NaN in output {fault - 1}" if fault else "changed a guard band or an input"
                raise AssertionError(f"{Launch(seeds[index], self.kinds, self.most_rows)} {what}")

    def launch(self, launch, faults, is_sample):
        arena, inputs_end, written = self.arena, launch.end, []
        arena[:inputs_end].fill_(POISON)
        for name, buffer in launch.buffers.items():
            count = math.prod(buffer.shape)
            if name in launch.given:
                values = torch.tensor(launch.given[name], dtype=buffer.dtype)
            else:
                values = self.pools[buffer.dtype][launch.rng.randint(0, POOL - count) :][:count]
            buffer.flat(arena).copy_(values, non_blocking=True)
        self.before[:inputs_end].copy_(arena[:inputs_end])

        def allocate(shape, strides, *, dtype, device):
            start = launch.end
            written.append(launch.place(dtype, *shape))
            for memory in (arena, self.before):
                memory[start : launch.end].fill_(POISON)
            return written[-1].tensor(arena)

        outputs = self.enqueue(launch, allocate, written)
        if is_sample:
            self.compare(launch, outputs, self.before[:inputs_end].to("cpu", copy=True))
        for index, output in enumerate(outputs):
            values = output.flatten()
            torch.any(torch.ne(values, values, out=self.differs[: len(values)]), 0, out=faults[1 + index])
        for buffer in written:
            arena[buffer.start : buffer.end].fill_(POISON)
        torch.any(
            torch.ne(arena[: launch.end], self.before[: launch.end], out=self.differs[: launch.end]), 0, out=faults[0]
        )

    def enqueue(self, launch, allocate, written):
        def observer(enqueued):
            self.keys.update(key for _, _, key, _ in enqueued.kernels)

        return list(launch.run(self.arena, allocate, observer).values())

    def compare(self, launch, outputs, host):
        """Runs the same launch through the CPU reference, on a copy of its inputs."""
        for index, (output, expected) in enumerate(
            zip(outputs, launch.run(host, torch.empty_strided).values(), strict=True)
        ):
            is_sum = output.dtype == F32 and launch.kind.operation != "dw2"
            # A token's result is a sum of rows that were each rounded, so an error is relative to those.
            is_combined = launch.kind.operation == "moe" and index == 0 and expected.numel()
            epsilon = max(torch.finfo(output.dtype).eps, 1e-5) if output.is_floating_point() else 0
            torch.testing.assert_close(
                output.cpu().double(),
                expected.double(),
                rtol=epsilon,
                atol=1e-4
                + is_sum * 2e-5 * math.sqrt(launch.terms)
                + (epsilon * float(expected.abs().max()) if is_combined else 0),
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
    # `moe` has three GEMMs (`fc1` may gather) and their versions for small batches, and there are four helpers.
    assert len(kernels) <= len(kinds()) - 1 + 2 * 3 + 4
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
        def enqueue(self, launch, allocate, written):
            outputs = super().enqueue(launch, allocate, written)
            self.arena[written[0].end + offset] = byte
            return outputs

    with pytest.raises(AssertionError, match=complaint):
        hire("cpu", most_rows=20, worker=Stray)[0].run(range(3), sample_every=1)
