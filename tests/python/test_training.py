"""Whole training runs: the same bits twice, the first step's compiles, and memory."""

import gc
import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import GROUPS, HIDDEN, TOP, assert_identical, batch, experts, plain_moe, step
from test_process import assert_runs_in_a_new_process

import grouptile as gt
from grouptile import _expert, _native, _rehearsal


def train(device, steps, count, ours=True):
    """Fits a router and float32 experts under autocast. Returns a hash of the weights, and each step's loss."""
    layer = experts(device, dtype=torch.float32)
    router, teacher = (torch.nn.Linear(HIDDEN, width, device=device) for width in (GROUPS, HIDDEN))
    parameters = [*layer.parameters(), *router.parameters()]
    optimizer, losses = torch.optim.Adam(parameters, 3e-3), []
    for _ in range(steps):
        tokens = torch.randn(count, HIDDEN, device=device, requires_grad=True)
        weights, ids = router(tokens).softmax(-1).topk(TOP)
        with torch.autocast(device, torch.bfloat16, enabled=ours):
            y = layer(tokens, ids, weights) if ours else plain_moe(tokens, layer.w1, layer.w2, ids, weights)
        loss = (y - teacher(tokens).detach().abs()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    as_bytes = torch.cat([parameter.detach().flatten() for parameter in parameters]).view(torch.uint8)
    return hashlib.sha256(bytes(as_bytes.tolist())).hexdigest(), losses


def test_the_loss_follows_plain_pytorch():
    torch.testing.assert_close(train("cpu", 20, 64)[1], train("cpu", 20, 64, ours=False)[1], rtol=0.02, atol=0)


@pytest.mark.gpu
def test_two_runs_of_200_steps_end_with_the_same_bytes(tmp_path, monkeypatch):
    def run(name):
        assert_runs_in_a_new_process(f"""
            import json, pathlib, torch
            from test_training import train

            torch.use_deterministic_algorithms(True)
            pathlib.Path("{tmp_path / name}").write_text(json.dumps(train("cuda", 200, 4096)))
        """)
        return json.loads((tmp_path / name).read_text())

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(run, "ab")
        _, expected = train("cuda", 200, 4096, ours=False)
        first, second = runs
    assert first == second
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(first[1], expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("main_grad", [False, True])
def test_the_first_step_prepares_its_calls_on_other_threads(main_grad, monkeypatch):
    def prepare(form, program, operands, tensors, numbers, wanted, settings, *rest):
        layouts = [described and described[1:] for described in (*operands, *dict(tensors).values())]
        call = repr((form, program.text, layouts, numbers, wanted, settings[-1]))
        (here if threading.current_thread() is caller else elsewhere).append(call)
        return original(form, program, operands, tensors, numbers, wanted, settings, *rest)

    def gradients():
        for w in (layer.w1, layer.w2):
            w.main_grad = torch.zeros(w.shape)
        layer.zero_grad()
        layer(*batch("cpu")).sum().backward()
        return [w.main_grad if main_grad else w.grad for w in (layer.w1, layer.w2)]

    layer, here, elsewhere = experts("cpu", bias=True, main_grad=main_grad), [], []
    original, caller, expected = _native.prepare, threading.current_thread(), gradients()
    monkeypatch.setattr(_native, "prepare", prepare)
    monkeypatch.setattr(_expert, "_compiles", lambda x: True)
    monkeypatch.setattr(_rehearsal, "_rehearsed", set())
    assert_identical(gradients(), expected)
    here.clear()
    gradients()
    assert sorted(here) == sorted(elsewhere) and len(here) == 7


@pytest.mark.gpu
def test_the_kernels_of_a_new_activation_compile_side_by_side(monkeypatch):
    def prepare(*arguments):
        began = time.perf_counter()
        prepared = original(*arguments)
        if threading.current_thread().name.startswith("grouptile"):
            early.update(key for _, _, key, _ in prepared.kernels)
            spans.append((began, time.perf_counter()))
        return prepared

    original, early, spans = _native.prepare, set(), []
    text = f"epilogue new(a[row, 2*col]) {{ let g, u = a; out h[row, col] = silu(g) * u * {1 + time.time() % 1} }}"
    monkeypatch.setattr(_native, "prepare", prepare)
    with gt.record() as launches:
        step(experts("cuda", gt.Epilogue(text)), *batch("cuda", 300))
    assert {launch.key for launch in launches} == early
    slowest = sorted(spans, key=lambda span: span[0] - span[1])[:2]
    assert max(began for began, _ in slowest) < min(ended for _, ended in slowest)


def test_steps_leave_no_tensors_behind(device):
    def alive():
        return [list(thing.shape) for thing in gc.get_objects() if type(thing) is torch.Tensor]

    layer = experts(device)
    step(layer, *batch(device))
    gc.collect()
    gc.disable()
    try:
        before = alive()
        for count in range(1, 100, 17):
            step(layer, *batch(device, count))
            layer(*batch(device, count))
        assert len(after := alive()) <= len(before), f"{before} became {after}"
    finally:
        gc.enable()
