"""`row_sum`, `row_mean` and `row_max`: values, gradients, stages, and what is saved."""

import math

import pytest
import torch
from activations import example
from torch.nn import functional as F
from whole_rows import BY_ROW, Layer

import grouptile as gt
from layers import assert_identical, assert_near, dtype_on, with_gradients

FORMS = {
    "softmax(acc)": lambda x: x.softmax(-1),
    "log_softmax(acc)": lambda x: x.log_softmax(-1),
    "layer_norm(acc, 1e-5)": lambda x: F.layer_norm(x, x.shape[-1:]),
    "acc / row_max(abs(acc))": lambda x: x / x.abs().amax(-1, keepdim=True),
    "acc * row_sum(2) - row_max(row_mean(acc))": lambda x: x * 2 * x.shape[-1] - x.mean(-1, keepdim=True),
}


def epilogue(value, axes="[row, col]", inputs=""):
    return gt.Epilogue(f"epilogue f(acc{axes}{inputs}) {{ out h{axes} = {value} }}")


def eighths(*shape, device, dtype=torch.float32):
    """Few enough values that a row's largest is often tied, and that products are exact."""
    drawn = torch.randint(-16, 17, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (drawn / 8).to(device, dtype).requires_grad_()


def gemm(device, n=400):
    x, w = (eighths(*shape, device=device, dtype=torch.bfloat16) for shape in [(205, 16), (3, n, 16)])
    return x, w, gt.offsets([170, 0, 30], device)


@pytest.mark.parametrize("value", FORMS)
def test_values_and_gradients_are_pytorchs(value, device):
    x = eighths(70, 300, device=device)
    assert_near(
        with_gradients(gt.apply(epilogue(value), x), [x]), with_gradients(FORMS[value](x.double()).float(), [x])
    )


@pytest.mark.parametrize("pairs", ["halves", "interleave:1"])
def test_each_half_of_a_pair_has_its_own(pairs, device):
    x = eighths(20, 144, device=device)
    expected = x.view(20, 2, 72).softmax(2) if pairs == "halves" else x.view(20, 72, 2).softmax(1)
    got = gt.apply(epilogue("softmax(acc)", "[row, 2*col]"), x, pairs=pairs)
    assert_near(with_gradients(got, [x]), with_gradients(expected.flatten(1), [x]))


def test_a_nan_stays_in_its_row_and_masked_columns_count_for_nothing(device):
    x = torch.tensor([[0, -math.inf, 0, -math.inf], [1, math.nan, 2, 3]], device=device)
    torch.testing.assert_close(gt.apply(epilogue("softmax(acc)"), x), x.softmax(-1), equal_nan=True)


def test_a_branch_that_no_column_takes_adds_nothing():
    x = torch.tensor([[-1.0, 0, -2], [1, 4, 9]], requires_grad=True)
    gt.apply(epilogue("where(acc > 0, row_sum(sqrt(acc)), acc)"), x).sum().backward()
    assert_identical(x.grad, torch.tensor([[1, 1, 1], [1.5, 0.75, 0.5]]))


@pytest.mark.parametrize("name", BY_ROW)
def test_the_examples_in_moe_are_pytorchs(name, device):
    layer = Layer(name, device, dtype_on(device))
    leaves = list(layer.leaves.values())
    assert_near(with_gradients(layer.ours(), leaves), with_gradients(layer.plain(), leaves))


@pytest.mark.parametrize("name", BY_ROW)
def test_the_examples_keep_their_bits_across_runs_schedules_and_batches(name, device):
    layer = Layer(name, device, torch.bfloat16)
    leaves = list(layer.leaves.values())
    usual = with_gradients(layer.ours(), leaves)
    assert_identical(with_gradients(layer.ours(), leaves), usual)
    assert_identical(with_gradients(layer.ours(schedule="tile 64 x 128; claim static"), leaves), usual)
    assert_identical(with_gradients(layer.ours(3), leaves[:1])[1][:3], usual[1][:3])
    with torch.no_grad():
        assert_identical(layer.ours(3), usual[0][:3])


def test_a_gradient_has_the_same_bits_when_it_is_the_only_one():
    layer = Layer("polynorm", "cpu", torch.bfloat16)
    leaves = list(layer.leaves.values())
    for leaf, expected in zip(leaves, with_gradients(layer.ours(), leaves)[1:], strict=True):
        assert_identical(with_gradients(layer.ours(), [leaf])[1], expected)


def test_every_stage_sees_the_rounded_product(device):
    x, w, offs = gemm(device)
    act = epilogue("acc / row_max(abs(acc)) + softmax(acc)")
    apart = gt.apply(act, gt.grouped_linear(x, w, offs), offs)
    assert_identical(with_gradients(gt.grouped_linear(x, w, offs, act), [x, w]), with_gradients(apart, [x, w]))


def test_an_overflow_of_the_stored_product_is_not_hidden():
    x, w = torch.full((1, 8), 128.0).half(), torch.full((1, 8, 8), 128.0).half()
    assert gt.grouped_linear(x, w, gt.offsets([1]), epilogue("row_max(acc) / 16")).isinf().all()


def test_further_outputs_and_formats_come_from_the_last_stage(device):
    x, w, offs = gemm(device, n=256)
    act = gt.Epilogue("""epilogue f(acc[row, col]) {
        out q[row, col]: mxfp8 = rms_norm(acc, 1e-6)
        out same[row, col] = acc
        out wide[row, col]: f32 = q
        out peak[group] = amax(q)
    }""")
    q, same, wide, peak = gt.grouped_linear(x, w, offs, act)
    assert_identical(same, gt.grouped_linear(x, w, offs))
    assert_near([wide], [F.rms_norm(same.double(), [256], eps=1e-6).float()])
    assert_identical(gt.dequantize(q), gt.dequantize(gt.quantize(wide.detach(), "mxfp8")))
    assert peak.tolist() == [wide[:170].max().item(), -math.inf, wide[170:200].max().item()]


@pytest.mark.parametrize(("name", "statistics"), [("polynorm", 3), ("sub_ln", 2), ("dropout", 0)])
def test_only_the_statistics_and_the_seed_are_saved_beside_the_product(name, statistics):
    def saved_bytes(layer):
        sizes, own = [], {id(leaf) for leaf in layer.inputs.values()}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append((id(t) not in own) * t.nbytes), int):
            layer.ours()
        return sum(sizes)

    layer, usual = Layer(name, "cpu", torch.bfloat16), Layer("dropout", "cpu", torch.bfloat16)
    usual.act = gt.swiglu
    assert saved_bytes(layer) - saved_bytes(usual) == 4 * statistics * layer.ids.numel() + 8 * (name == "dropout")


@pytest.mark.gpu
def test_polynorm_takes_one_more_pass_in_each_direction():
    layer = Layer("polynorm", "cuda", torch.bfloat16)
    with gt.record() as forward:
        y = layer.ours()
    with gt.record() as backward:
        with_gradients(y, list(layer.leaves.values()))
    for launches in (forward, backward):
        assert [launch.kind for launch in launches if launch.kind in ("rows", "apply")] == ["rows", "apply", "rows"]


def test_a_step_by_hand_computes_the_statistics_again():
    layer = Layer("polynorm", "cpu", torch.float64, count=9, cols=5)
    x, w1, w2 = map(layer.leaves.get, ["tokens", "w1", "w2"])
    act, offs = layer.act(**layer.inputs), gt.offsets([4, 0, 2, 3])
    step = gt.Step(offs, act)
    h, product = step.fc1(x, w1)
    y = gt.expert_mlp(x, w1, w2, offs, act)
    dx = step.dx(step.dact(torch.ones_like(y), w2, product, ["dc"])["dc"], w1)
    assert_identical([step.fc2(h, w2), dx], [y, *torch.autograd.grad(y.sum(), x)])


def test_the_printed_backward_runs():
    x, gamma, beta = eighths(4, 12, device="cpu"), eighths(1, 6, device="cpu"), eighths(1, 6, device="cpu")
    act, offs = example("sub_ln"), gt.offsets([4])
    h = gt.apply(act(gamma=gamma, beta=beta), x, offs)
    printed = gt.apply(gt.Epilogue(str(act.grad()))(acc=x, gamma=gamma), h.detach(), offs)
    assert_near(printed[:3], torch.autograd.grad(h, [x, gamma, beta], h.detach()))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_no_rows_or_no_columns(shape, device):
    x = torch.ones(shape, device=device, requires_grad=True)
    assert [tensor.shape for tensor in with_gradients(gt.apply(epilogue("softmax(acc)"), x), [x])] == [shape] * 2


def test_it_compiles_without_a_graph_break_or_a_new_graph(device):
    layer = Layer("sub_ln", device, torch.bfloat16)
    tokens, weights, w1, w2 = map(layer.leaves.get, ["tokens", "weights", "w1", "w2"])

    def call(tokens, ids, weights):
        return gt.moe(tokens, w1, w2, ids, weights, layer.act(**layer.inputs))

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in [(150, "default"), (140, "fail_on_recompile")]:
        given = [tokens[:count].clone(), layer.ids[:count].clone(), weights[:count].clone()]
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled(*given), [given[0], w1])
        assert_identical(got, with_gradients(call(*given), [given[0], w1]))
