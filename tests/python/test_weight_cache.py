"""Weights are quantised afresh on every call, except inside `cache_weights`."""

import copy
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import grouptile as gt
from layers import assert_identical, batch, experts, step, with_gradients

X, OFFS = torch.ones(3, 32), gt.offsets([1, 2])


def layer_on(device, precision="fp8_block"):
    return experts(device, precision=precision, dtype=torch.bfloat16)


def run(layer, call=None):
    return step(layer, *batch(layer.w1.device.type, dtype=torch.bfloat16), call)


def assert_fresh(layer, call=None):
    assert_identical(run(layer, call), run(copy.deepcopy(layer)))


def random_weights(groups=2):
    return torch.randn(groups, 32, 32, generator=torch.Generator().manual_seed(0))


def product(w):
    return gt.grouped_linear(X, w, OFFS, precision="mxfp8")


def write_unseen(*weights):
    """Results stay as they were only if a kept copy is read."""
    for w in weights:
        w.data.mul_(-2)


def quantized_bytes():
    gc.collect()
    return sum(each.values.nbytes for each in gc.get_objects() if type(each) is gt.Quantized)


def fused_adamw(layer):
    w = layer.w1.data
    state = [torch.ones_like(w)], [torch.zeros_like(w)], [torch.zeros_like(w)], [], [torch.zeros((), device=w.device)]
    options = {"beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0.0, "eps": 1e-8}
    torch.optim._functional.adamw([w], *state, fused=True, amsgrad=False, maximize=False, **options)


COUNTED = {
    "in_place": lambda layer: layer.w1.detach().neg_(),
    "state_dict": lambda layer: layer.load_state_dict({name: -w for name, w in layer.state_dict().items()}),
    "new_storage": lambda layer: setattr(layer.w1, "data", -layer.w1.data),
}
UPDATES = COUNTED | {
    "through_data": lambda layer: write_unseen(layer.w1, layer.w2),
    "through_storage": lambda layer: layer.w1.untyped_storage().copy_((-layer.w1).untyped_storage()),
    "fused_adamw": fused_adamw,
}


@pytest.mark.parametrize("update", UPDATES)
def test_by_default_every_update_is_seen(update, device):
    layer = layer_on(device)
    before = run(layer)
    UPDATES[update](layer)
    assert not torch.equal(run(layer)[0], before[0])
    assert_fresh(layer)


def test_by_default_nothing_is_kept():
    layer, before = layer_on("cpu"), quantized_bytes()
    run(layer)
    assert quantized_bytes() == before


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_block_keeps_the_copies_of_both_passes_until_it_ends(recomputes, device):
    layer = layer_on(device)
    call = (lambda *given: checkpoint(layer, *given, use_reentrant=False)) if recomputes else layer
    expected = run(layer)
    with gt.cache_weights():
        assert_identical(run(layer, call), expected)
        write_unseen(layer.w1, layer.w2)
        assert_identical(run(layer, call), expected)
    assert_fresh(layer, call)
    with gt.cache_weights():
        assert_fresh(layer, call)


def test_so_it_does_for_lists_and_master_weights_under_autocast():
    layer, (tokens, ids, weights) = experts("cpu", dtype=torch.float32), batch("cpu", dtype=torch.float32)
    w1 = [torch.nn.Parameter(matrix.clone()) for matrix in layer.w1.detach()]

    def results():
        with torch.autocast("cpu", torch.bfloat16):
            y = gt.moe(tokens, w1, layer.w2, ids, weights, gt.swiglu, precision="mxfp8")
        return with_gradients(y, [tokens])

    with gt.cache_weights():
        expected = results()
        write_unseen(*w1, layer.w2)
        assert_identical(results(), expected)


@pytest.mark.parametrize("update", UPDATES)
def test_in_a_block_an_update_is_seen_if_pytorch_counts_it_or_after_a_clear(update, device):
    layer = layer_on(device)
    with gt.cache_weights():
        run(layer)
        UPDATES[update](layer)
        if update not in COUNTED:
            gt.clear_weight_cache()
        assert_fresh(layer)


def test_the_outermost_block_decides_and_an_error_ends_it():
    w, before = random_weights(), quantized_bytes()
    with pytest.raises(KeyError), gt.cache_weights():
        with gt.cache_weights():
            y = product(w)
        write_unseen(w)
        assert_identical(product(w), y)
        raise KeyError
    assert_identical(product(w), -2 * y)
    assert quantized_bytes() == before


def test_a_block_covers_backward_passes_on_any_thread_and_no_other_calls():
    w, x = random_weights(), X.clone().requires_grad_()
    with gt.cache_weights(), ThreadPoolExecutor(1) as pool:
        y = gt.grouped_linear(x, w, OFFS, precision="mxfp8")
        dx = pool.submit(torch.autograd.grad, y.sum(), x, retain_graph=True).result()
        write_unseen(w)
        assert_identical(pool.submit(torch.autograd.grad, y.sum(), x).result(), dx)
        assert_identical(pool.submit(product, w).result(), -2 * y)

        layer = layer_on("cpu")
        pool.submit(run, layer).result()
        write_unseen(layer.w1, layer.w2)
        pool.submit(assert_fresh, layer).result()


def test_views_and_precisions_have_copies_of_their_own():
    w = random_weights(4)
    views = w[:2], w[2:], w[::2], w[:2].mT, w[:2, :16], list(w[:2]), list(w[:2].mT)

    def products():
        return [gt.grouped_linear(X, view, OFFS, precision=each) for view in views for each in ("mxfp8", "mxfp4")]

    expected = products()
    with gt.cache_weights():
        assert_identical(products(), expected)


@pytest.mark.parametrize("apart", [False, True])
def test_varying_lists_keep_at_most_one_copy_of_the_weights(apart):
    w, before = random_weights(6), quantized_bytes()
    matrices = [matrix.clone() if apart else matrix for matrix in w]
    with gt.cache_weights():
        for pair in itertools.permutations(matrices, 2):
            assert_identical(product(pair), product(torch.stack(pair)))
        assert 0 < quantized_bytes() - before <= w.numel()


def test_copies_die_with_their_weights():
    w, before = random_weights(), quantized_bytes()
    with gt.cache_weights():
        y = product(w)
        for factor in (2, 4, 8):  # temporaries, which the allocator puts at one address
            assert_identical(product(factor * w), factor * y)
        storage = weakref.ref(w.untyped_storage())
        del w
        assert storage() is None and quantized_bytes() == before


def test_parameters_that_take_turns_in_one_buffer_are_told_apart():
    """As under sharding with a fixed buffer for the gathered weights."""
    w, buffer = random_weights(), torch.empty(2, 32, 32)
    parameters, y = {factor: torch.nn.Parameter(buffer.data) for factor in (1, 2)}, product(w)
    with gt.cache_weights():
        for factor in (1, 2, 1, 2):
            buffer.copy_(factor * w)
            assert_identical(product(parameters[factor]), factor * y)


def test_a_kept_copy_does_not_hide_freed_storage():
    w = random_weights()
    with gt.cache_weights():
        product(w)
        w.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="`w` needs"):
            product(w)


@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_errors_name_the_weights(block):
    with block(), pytest.raises(TypeError, match="`w` has type f64; expected bf16, f16 or f32"):
        gt.grouped_linear(X, random_weights().double().requires_grad_(), OFFS, precision="fp8_block")
    with block(), pytest.raises(ValueError, match=r"`w` has shape \[2, 32, 31\]; expected an even last dimension"):
        gt.grouped_linear(X[:, :31], random_weights()[..., :31], OFFS, precision="mxfp4")


@torch.inference_mode()
def test_generation():
    w = random_weights()
    with gt.cache_weights():
        y = product(w.mT)
        w.neg_()
        assert_identical(product(w.mT), y)
    assert_identical(product(w.mT), -y)


@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_the_transpose_of_frozen_fp8_weights_follows_them(block):
    w = gt.quantize(random_weights(), "fp8_128x128")
    with block():
        y = gt.grouped_linear(X, w.mT, OFFS, precision="fp8_block")
        w.scales.mul_(2)
        assert_identical(gt.grouped_linear(X, w.mT, OFFS, precision="fp8_block"), 2 * y)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_does_the_same(backend):
    torch._dynamo.reset()
    layer = layer_on("cpu")
    graph = torch.compile(layer, fullgraph=True, backend=backend)
    with gt.cache_weights():
        expected = run(layer, graph)
        write_unseen(layer.w1, layer.w2)
        assert_identical(run(layer, graph), expected)
    for _ in range(2):
        assert_fresh(layer, graph)
        write_unseen(layer.w1)


def test_weights_that_a_graph_makes_are_never_stale():
    """Inductor builds the second weight in the memory of the first, and views `w` with a new version counter."""

    def model(x, w):
        x = gt.grouped_linear(x, w @ w, OFFS, precision="mxfp8")
        x = gt.grouped_linear(x, w @ w.mT, OFFS, precision="mxfp8")
        return gt.grouped_linear(x, w.mT, OFFS, precision="mxfp8")

    w, graph = torch.nn.Parameter(random_weights()), torch.compile(model, fullgraph=True)
    with torch.no_grad(), gt.cache_weights():
        for _ in range(2):
            assert_identical(graph(X, w), model(X, w.clone()))
            w.add_(1)


@pytest.mark.gpu
def test_a_copy_is_read_only_on_the_stream_that_made_it():
    layer = layer_on("cuda")
    with gt.cache_weights():
        run(layer)
        write_unseen(layer.w1, layer.w2)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_fresh(layer)
        torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_a_cuda_graph_replays_with_new_weights(block):
    layer, graph, stream = layer_on("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    arguments = batch("cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with block():
        with torch.cuda.stream(stream):
            before = layer(*arguments)
        with torch.cuda.graph(graph, stream=stream):
            y = layer(*arguments)
        layer.w2.data.neg_()
        graph.replay()
        assert torch.equal(y, -before)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_so_does_one_of_inductors(block):
    torch._dynamo.reset()
    layer = layer_on("cuda")
    graph = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with block():
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_fresh(layer, graph)
            layer.w1.data.neg_()
