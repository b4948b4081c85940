"""Life inside a training process: streams, threads, graphs, forks and changing batches."""

import math
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from activations import SWIGLU
from oracle import assert_all_near, assert_same_bits
from problems import Mlp, ends

import grouptile as gt


def assert_runs_in_a_new_process(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr


def delay():
    """Holds the current stream back for some 50 ms, so that launches queue up behind it."""
    torch.cuda._sleep(10**8)


@pytest.mark.gpu
def test_kernels_run_on_the_callers_stream():
    problem = Mlp(SWIGLU, "cuda")
    expected, given = problem.run(), problem.tensors
    problem.tensors = {name: tensor * math.nan for name, tensor in given.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        for name, tensor in given.items():
            problem.tensors[name].copy_(tensor)
        assert_same_bits(problem.run(), expected)


@pytest.mark.gpu
def test_two_streams_at_once_share_no_scratch():
    # Each leaves most SMs free, so the two really overlap.
    schedule = f"claim dynamic; spare {torch.cuda.get_device_properties().multi_processor_count - 8}"
    problems = [Mlp(SWIGLU, "cuda", [900, 0, 333 * seed], k=264, cols=520, grid=False, seed=seed) for seed in (1, 2)]
    expected, streams = [problem.run(schedule=schedule) for problem in problems], [torch.cuda.Stream() for _ in "ab"]
    torch.cuda.synchronize()
    results = []
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                delay()
            results.append(problems[turn % 2].run(schedule=schedule))
    torch.cuda.synchronize()
    for turn, got in enumerate(results):
        assert_same_bits(got, expected[turn % 2])


def test_several_threads_at_once(device):
    problems = [Mlp(SWIGLU, device, [40 * seed, 7], grid=False, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(Mlp.run, problems))
    for got, problem in zip(results, problems, strict=True):
        assert_same_bits(got, problem.run())


@pytest.mark.gpu
def test_a_device_other_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    problem = Mlp(SWIGLU, "cuda:1")
    assert_all_near(problem.run(), problem.expected())
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu():
    problem, done = Mlp(SWIGLU, "cuda"), torch.cuda.Event()
    problem.run()
    for _ in range(10):
        delay()
    done.record()
    problem.run()
    assert not done.query()


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [None, "claim dynamic", "reduce atomic"])
def test_a_graph_replays_with_new_offsets(schedule):
    problem, graph = Mlp(SWIGLU, "cuda", [100, 200, 300, 0]), torch.cuda.CUDAGraph()
    problem.run(schedule=schedule)
    with torch.cuda.graph(graph):
        got = problem.run(schedule=schedule)
    for sizes in [[100, 200, 300, 0], [0, 605, 0, 0], [1, 7, 17, 193], [0, 0, 0, 0], [300, 0, 5, 300]]:
        problem.offs.copy_(ends(sizes))
        graph.replay()
        assert_all_near(got, problem.expected())


@pytest.mark.gpu
def test_the_very_first_call_may_be_captured():
    assert_runs_in_a_new_process("""
        import torch
        from activations import SWIGLU
        from oracle import assert_all_near
        from problems import Mlp

        problem, graph = Mlp(SWIGLU, "cuda"), torch.cuda.CUDAGraph()
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # starts autograd's own thread
        with torch.cuda.graph(graph):
            got = problem.run()
        for _ in range(2):
            graph.replay()
            assert_all_near(got, problem.expected())
    """)


def test_a_child_forked_after_the_import_can_use_the_device(device):
    assert_runs_in_a_new_process(f"""
        import os
        import torch
        import grouptile
        from activations import SWIGLU
        from problems import Linear

        assert not torch.cuda.is_initialized()
        if os.fork():
            assert os.wait()[1] == 0
        else:
            Linear(SWIGLU, "{device}").check()
    """)


@pytest.mark.gpu
def test_new_sizes_compile_nothing_and_hold_no_memory():
    def keys(rows):
        # Autograd's thread would hold the last tensors for a moment after the backward pass has returned.
        with gt.record() as launches, torch.autograd.set_multithreading_enabled(False):
            Mlp(SWIGLU, "cuda", [rows, 3] * (1 + rows % 3), k=8 * (1 + rows % 20), cols=8 * (1 + rows % 50)).run()
        return tuple(launch.key for launch in launches)

    first, before = keys(1000), torch.cuda.memory_allocated()
    assert len({first, *map(keys, range(1, 3000, 97))}) <= 2, "only a small-batch variant is allowed"
    assert torch.cuda.memory_allocated() <= before
