"""Under `torch.autograd.detect_anomaly`, a NaN is reported with the line that made it."""

import math

import pytest
import torch

import grouptile as gt
from layers import assert_identical, batch, experts, step

TEXT = """\
fn root(x) = sqrt(x)
epilogue f(acc[row, col], shift = 0) {
    let safe = where(acc > 1, log(acc - 1), 0)
    let total = row_sum(root(acc + shift) + safe)
    out h[row, col] = acc / total
}"""


@pytest.fixture(autouse=True)
def detecting():
    with torch.autograd.set_detect_anomaly(True):
        yield


@pytest.mark.parametrize(
    ("row", "message"),
    [([4.0, -1], r"<text>:1: fn root\(x\)"), ([0.0, 0], r"<text>:5: out h\[row, col\] = acc / total")],
)
def test_in_the_forward_pass(row, message, device):
    with pytest.raises(RuntimeError, match=f"the forward pass of `f` made a NaN from numbers, at {message}"):
        gt.apply(gt.Epilogue(TEXT), torch.tensor([[1.0, 2], row], device=device))


def test_in_the_backward_pass_of_a_file(tmp_path):
    (path := tmp_path / "f.gt").write_text("# a comment\n" + TEXT.replace("acc / total", "0 * total"))
    h = gt.apply(gt.Epilogue.load(path), torch.tensor([[0.0, 2]], requires_grad=True))
    with pytest.raises(RuntimeError, match=r"the backward pass .* at .*f\.gt:2: fn root"):
        h.sum().backward()


def test_in_either_epilogue_of_a_layer():
    layer, f = experts("cpu", gt.relu), gt.Epilogue(TEXT)
    tokens, ids, weights = batch("cpu")
    for act, post in [(f, None), (gt.relu, f)]:
        with pytest.raises(RuntimeError, match="`f` made a NaN from numbers, at <text>:1"):
            gt.moe(tokens, layer.w1, layer.w2, ids, weights, act, post=post)


def test_a_nan_that_came_in_or_reaches_nothing_is_not_put_down_to_a_line():
    h = gt.apply(gt.Epilogue(TEXT), torch.tensor([[0.5, 2], [math.nan, 2]]))
    assert h.isnan().tolist() == [[False, False], [True, True]]


def test_the_results_are_the_same(device):
    layer = experts(device)
    got = step(layer, *batch(device))
    with torch.autograd.set_detect_anomaly(False):
        assert_identical(got, step(layer, *batch(device)))
