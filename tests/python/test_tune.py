"""`gt.tune` and `grouptile tune`. Most lines are fixed, so that there are few kernels to compile."""

import threading
from types import SimpleNamespace

import pytest
import torch

import grouptile as gt
import layers
from grouptile import _native

ONLY_CLAIM_IS_OPEN = "tile 64 x 128; heights fitted; cluster 1; stages 4; buffers 2; order group, col, row; mix off"


def operands(rows=300, k=64, n=128):
    torch.manual_seed(0)
    x, w, dy = (torch.randn(shape, device="cuda").bfloat16() for shape in [(rows, k), (3, n, k), (rows, n)])
    return x, w, dy, gt.offsets([5, 0, rows - 20], "cuda")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"function": 3}, TypeError, "`function` is a int"),
        ({"function": print, "remember": "no"}, TypeError, "`remember` is 'no'"),
        ({"function": lambda: layers.experts("cpu")(*layers.batch("cpu"))}, ValueError, "no GEMM .* on a GPU"),
        ({"function": lambda: gt.tune(print)}, RuntimeError, "already running"),
        ({"function": lambda: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(arguments, error, message):
    with pytest.raises(error, match=message):
        gt.tune(**arguments)
    with pytest.raises(ValueError, match="nothing to tune"):
        gt.tune(lambda: None)


@pytest.mark.gpu
def test_a_training_step_tunes_each_gemm_once_and_keeps_its_results(capsys):
    layer, batch, found = layers.experts("cuda", schedule=ONLY_CLAIM_IS_OPEN), layers.batch("cuda"), []
    expected = layers.step(layer, *batch)
    results = gt.tune(lambda: found.extend(layers.step(layer, *batch) for _ in range(2)), remember=False)
    assert sorted(tuned.kernel for tuned in results) == ["dact", "dw1", "dw2", "dx", "fc1", "fc2"]
    assert capsys.readouterr().out == "".join(f"{tuned}\n" for tuned in results)
    for tuned in results:
        assert tuned.schedule.startswith(f"schedule swiglu.{tuned.kernel} {{\n") and "tile 64 x 128" in tuned.schedule
        assert sorted(trial.changes for trial in tuned.trials) == ["", "claim static"]
    pasted = layers.experts("cuda", schedule="".join(map(str, results)))
    for got in (*found, layers.step(pasted, *batch)):
        layers.assert_identical(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("listed", [False, True])
def test_a_main_grad_is_added_to_once(listed):
    x, w, dy, offs = operands()

    def accumulated(call):
        parts = [part.clone().requires_grad_() for part in (w if listed else [w])]
        for part in parts:
            part.main_grad = torch.ones_like(part, dtype=torch.float32)
        y = gt.grouped_linear(x, parts if listed else parts[0], offs, schedule=ONLY_CLAIM_IS_OPEN, main_grad=True)
        call(lambda: y.backward(dy))
        return [part.main_grad for part in parts]

    tuned = accumulated(lambda backward: gt.tune(backward, remember=False, quiet=True))
    layers.assert_identical(tuned, accumulated(lambda backward: backward()))


@pytest.mark.gpu
def test_a_capture_cannot_be_tuned():
    x, w, _, offs = operands()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="tune before capturing"):
        gt.tune(lambda: gt.grouped_linear(x, w, offs, schedule=ONLY_CLAIM_IS_OPEN))


@pytest.mark.gpu
def test_other_bits_are_an_error():
    """A race reads `prob` where it lies. Here that is host memory, in which a thread keeps changing one row's."""
    (x, w, _, offs), done = operands(), threading.Event()
    pinned = torch.ones(len(x)).pin_memory()
    interface = {"shape": pinned.shape, "typestr": "<f4", "data": (pinned.data_ptr(), False), "version": 3}
    act = gt.swiglu(prob=torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda"))

    def scribble():
        while not done.is_set():
            pinned[7].normal_()

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        with pytest.raises(RuntimeError, match=f"with `claim static`, element {7 * 64} of `h` has other bits"):
            for _ in range(20):  # on a busy host, the thread may not run between the two launches that are compared
                gt.tune(lambda: gt.grouped_linear(x, w, offs, act, schedule=ONLY_CLAIM_IS_OPEN), remember=False)
    finally:
        done.set()
        thread.join()


@pytest.mark.gpu
def test_the_command_remembers_its_winner_for_later_calls(tmp_path, capfd, monkeypatch):
    """At fixed heights, groups of one row are sure to gain by a shorter tile."""

    def grouptile(*arguments):
        assert _native.main(["grouptile", *arguments]) == 0
        return capfd.readouterr().out

    monkeypatch.setenv("GROUPTILE_CACHE_DIR", str(tmp_path))
    lines = "heights fixed; consumers pingpong; cluster 1; stages auto; buffers 2; order group, col, row; mix off"
    lines += "; claim dynamic"
    options = ["relu", "--without", "bias,prob", "--sizes", ",".join(["1"] * 512), "--n", "4096", "--k", "64"]
    options += ["--schedule", lines]
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(512, 64), (512, 4096, 64)])
    offs = gt.offsets([1] * 512, "cuda")

    def kernel(schedule):
        with gt.record() as launches:
            gt.grouped_linear(x, w, offs, gt.relu, schedule=schedule)
        return launches[0].key

    default = kernel(lines)
    grouptile("tune", *options, "--dry-run")
    assert kernel(lines) == default and "tuned" not in grouptile("cache").replace(str(tmp_path), "")

    report = grouptile("tune", *options)
    assert kernel(lines) == kernel(report) != default
    assert "tuning has changed that to: tile " in grouptile("schedule", *options)
    assert "tuned relu.fc1 on " in grouptile("cache")
    monkeypatch.setenv("GROUPTILE_TUNED", "0")
    assert kernel(lines) == default
    assert "removed 1 tuned schedule" in grouptile("cache", "clear")
