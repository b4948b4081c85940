"""Weights are quantised once for each update, and never read stale."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from layers import assert_identical, batch, experts, step
from torch.utils.checkpoint import checkpoint

import grouptile as gt
from grouptile import _expert, _weight_cache


@pytest.fixture
def made(monkeypatch):
    """Gains an element for each weight that is quantised: a weak reference to the copy."""

    def quantize(*arguments):
        quantized = gt.quantize(*arguments)
        copies.append(weakref.ref(quantized))
        return quantized

    copies = []
    monkeypatch.setattr(_weight_cache, "quantize", quantize)
    torch._dynamo.reset()
    return copies


def layer_on(device, precision="fp8_block"):
    return experts(device, precision=precision, dtype=torch.bfloat16)


def run(layer, call=None):
    return step(layer, *batch(layer.w1.device.type, dtype=torch.bfloat16), call)


def assert_fresh(layer, call=None):
    assert_identical(run(layer, call), run(copy.deepcopy(layer)))


def test_steps_share_the_copies(made, device):
    layer = layer_on(device)
    first = run(layer)
    assert len(made) == 4  # each weight, and its transpose
    assert_identical(run(layer), first)
    assert_identical(run(layer, lambda *given: checkpoint(layer, *given, use_reentrant=False)), first)
    assert len(made) == 4


def test_so_do_lists_and_master_weights_under_autocast(made):
    layer, (tokens, ids, weights) = experts("cpu", dtype=torch.float32), batch("cpu", dtype=torch.float32)
    w1 = [torch.nn.Parameter(matrix.clone()) for matrix in layer.w1.detach()]

    def count():
        with torch.autocast("cpu", torch.bfloat16):
            y = gt.moe(tokens, w1, layer.w2, ids, weights, gt.swiglu, precision="mxfp8")
        y.sum().backward()
        return len(made)

    assert [count(), count()] == [4, 4]
    w1[-1].detach().neg_()
    assert count() == 6


def test_views_and_precisions_have_copies_of_their_own():
    w, x, offs = (
        torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0)),
        torch.ones(3, 32),
        gt.offsets([1, 2]),
    )
    for view in (w[:2], w[2:], w[::2], w[:2].mT, w[:2, :16], list(w[:2]), list(w[:2].mT)):
        for precision in ("mxfp8", "mxfp4"):
            expected = gt.grouped_linear(x, gt.quantize(torch.stack(list(view)), precision), offs, precision=precision)
            assert_identical(gt.grouped_linear(x, view, offs, precision=precision), expected)


def optimize(layer):
    layer.w1.grad = torch.ones_like(layer.w1)
    torch.optim.AdamW([layer.w1], lr=0.1, fused=True).step()


def through_data(layer):
    layer.w1.data.neg_()
    gt.clear_weight_cache()


UPDATES = {
    "in_place": lambda layer: layer.w1.detach().neg_(),
    "state_dict": lambda layer: layer.load_state_dict({name: -w for name, w in layer.state_dict().items()}),
    "new_storage": lambda layer: setattr(layer.w1, "data", -layer.w1.data),
    "fused_optimizer": optimize,
    "through_data": through_data,
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_is_seen(update, device):
    layer = layer_on(device)
    before = run(layer)
    UPDATES[update](layer)
    assert not torch.equal(run(layer)[0], before[0])
    assert_fresh(layer)


def test_copies_die_with_their_weights(made):
    layer = layer_on("cpu")
    run(layer)
    storage = weakref.ref(layer.w1.untyped_storage())
    assert all(copy() for copy in made)
    layer.w1 = layer.w2 = None
    assert storage() is None and not any(copy() for copy in made)


def test_weights_without_a_version_counter_are_quantised_each_time(made):
    with torch.inference_mode():
        layer, arguments = layer_on("cpu"), batch("cpu", dtype=torch.bfloat16)
        y = layer(*arguments)
        layer.w2.neg_()
        assert torch.equal(layer(*arguments), -y)
    assert len(made) == 4 and not any(copy() for copy in made)


def test_frozen_fp8_weights_are_transposed_once(monkeypatch):
    copies, original = [], _weight_cache._transposed_copy
    monkeypatch.setattr(_weight_cache, "_transposed_copy", lambda part: copies.append(part.dtype) or original(part))
    w, x, offs = gt.quantize(torch.ones(2, 8, 16), "fp8_128x128"), torch.ones(3, 8), gt.offsets([1, 2])
    results = [gt.grouped_linear(x, w.mT, offs, precision="fp8_block") for _ in range(2)]
    assert copies == [torch.float8_e4m3fn, torch.float32]
    w.scales.mul_(2)
    assert_identical(gt.grouped_linear(x, w.mT, offs, precision="fp8_block"), 2 * results[1])


def test_a_rehearsal_quantises_nothing(made, monkeypatch):
    def rehearse(key, step):
        step(calls)
        assert not made

    layer, calls = layer_on("cpu"), []
    monkeypatch.setattr(_expert, "_compiles", lambda x: True)
    monkeypatch.setattr(_expert, "rehearse", rehearse)
    run(layer)
    assert len(calls) == 6 and len(made) == 4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_shares_the_copies_and_sees_updates(backend, made):
    layer = layer_on("cpu")
    graph = torch.compile(layer, fullgraph=True, backend=backend)
    assert_identical(run(layer, graph), run(layer))
    assert len(made) == 4
    for update in ("in_place", "fused_optimizer"):
        UPDATES[update](layer)
        assert_fresh(layer, graph)


def test_weights_that_a_graph_makes_are_never_stale():
    """Inductor builds the second weight in the memory of the first, and views `w` with a new version counter."""

    def model(x, w):
        x = gt.grouped_linear(x, w @ w, offs, precision="mxfp8")
        x = gt.grouped_linear(x, w @ w.mT, offs, precision="mxfp8")
        return gt.grouped_linear(x, w.mT, offs, precision="mxfp8")

    w = torch.nn.Parameter(torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0)))
    x, offs, graph = torch.ones(3, 32), gt.offsets([1, 2]), torch.compile(model, fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            assert_identical(graph(x, w), model(x, w.clone()))
            w.add_(1)


@pytest.mark.gpu
def test_each_stream_has_copies_of_its_own(made):
    layer = layer_on("cuda")
    expected = run(layer)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        got = run(layer)
    torch.cuda.synchronize()
    assert_identical(got, expected)
    assert len(made) == 8


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_weights():
    layer, graph, stream = layer_on("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    arguments = batch("cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        before = layer(*arguments)
    with torch.cuda.graph(graph, stream=stream):
        y = layer(*arguments)
    layer.w2.detach().neg_()
    graph.replay()
    assert torch.equal(y, -before)


@pytest.mark.gpu
def test_so_does_one_of_inductors():
    layer = layer_on("cuda")
    graph = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_fresh(layer, graph)
        layer.w1.detach().neg_()


@pytest.mark.gpu
def test_a_replayed_optimiser_step_leaves_no_stale_copy(monkeypatch):
    monkeypatch.setattr(_weight_cache, "_steps_are_replayed", False)
    layer, graph = layer_on("cuda"), torch.cuda.CUDAGraph()
    optimizer = torch.optim.SGD([layer.w1], lr=1.0)
    layer.w1.grad = torch.full_like(layer.w1, 0.125)
    layer(*batch("cuda", dtype=torch.bfloat16))
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        graph.replay()
        assert_fresh(layer)


SHARDED = """
import torch, grouptile as gt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
layer = gt.nn.Experts(2, 32, 32, precision="mxfp8")
fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
layer(torch.ones(3, 32), torch.tensor([[0], [1], [1]]), torch.ones(3, 1))
assert not gt._weight_cache._entries
"""


def test_nothing_is_kept_under_fsdp():
    """Whether a stale copy would show depends on the address that the allocator gives the gathered weight."""
    done = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
