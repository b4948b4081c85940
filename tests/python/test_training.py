"""Whole training runs: the same bits twice, the first step's compiles, and memory."""

import gc
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import card
import pytest
import torch
from test_process import assert_runs_in_a_new_process

import grouptile as gt
from layers import GROUPS, HIDDEN, TOP, batch, experts, plain_moe, step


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


@pytest.mark.gpu
@pytest.mark.parametrize("main_grad", [False, True])
def test_the_first_forward_compiles_the_backward_too(main_grad, capfd, monkeypatch):
    monkeypatch.setenv("GROUPTILE_LOG", "1")
    text = f"epilogue new(a[row, 2*col]) {{ let g, u = a; out h[row, col] = silu(g) * u * {1 + time.time() % 1} }}"
    layer = experts("cuda", gt.Epilogue(text), bias=True, main_grad=main_grad)
    for w in (layer.w1, layer.w2):
        w.main_grad = torch.zeros_like(w, dtype=torch.float32)
    y = layer(*batch("cuda", 300))
    assert capfd.readouterr().err.count("compiled grouptile_new") == 2
    y.backward(torch.ones_like(y))
    assert "compiled" not in capfd.readouterr().err


@pytest.mark.gpu
def test_the_saved_product_is_freed_before_the_last_weight_gradient():
    layer = gt.nn.Experts(64, 512, 512, device="cuda", dtype=torch.bfloat16)
    tokens, ids = torch.randn(4096, 512, device="cuda").bfloat16(), torch.randint(64, (4096, 4), device="cuda")
    y = layer(tokens, ids, torch.ones_like(ids, dtype=torch.float32))
    product, before = ids.numel() * 1024 * 2, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(y, [layer.w1, layer.w2], y.detach())
    sorted_tokens = 0 if card.backend() == "hopper" else product // 2
    assert torch.cuda.max_memory_allocated() - before < layer.w1.nbytes + layer.w2.nbytes + sorted_tokens + product / 4


def test_steps_leave_no_tensors_behind(device):
    def alive():
        return [list(thing.shape) for thing in gc.get_objects() if type(thing) is torch.Tensor]

    layer = experts(device)
    step(layer, *batch(device))
    gc.collect()
    gc.disable()
    try:
        before = alive()
        with torch.autograd.set_multithreading_enabled(False):  # that thread may let go of a step's tensors late
            for count in range(1, 100, 17):
                step(layer, *batch(device, count))
                layer(*batch(device, count))
        assert len(after := alive()) <= len(before), f"{before} became {after}"
    finally:
        gc.enable()
