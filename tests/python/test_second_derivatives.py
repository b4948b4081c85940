"""`create_graph=True` and `torch.func`, against finite differences and against plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from whole_rows import BY_ROW, Layer, straight_through, uniform

import grouptile as gt
from layers import assert_identical, assert_near, batch, experts, plain_moe

pytestmark = pytest.mark.usefixtures("one_thread")

OFFS = gt.offsets([2, 0, 2])  # of 5 rows
IDS = torch.tensor([[2, 0], [-1, 2], [0, 0]])
RICH = gt.Epilogue("""
epilogue rich(acc[row, 2*col], gain[group, col], skip[row, col], scale[row], beta, shift = 0.25) {
    let gate, up = acc
    out h[row, col] = softmax(beta * gate) * sin(up + skip + shift) * gain * scale * uniform()
    out energy[row] = sum(h ** 2)
    out peak = amax(h)
    out total[group] = sum(up ** 3)
    out product[row, 2*col] = acc
}""")
POST = gt.Epilogue("""
epilogue post(y[row, col], gain[col], shift[row]) { out z[row, col] = rms_norm(y + shift, 0.5) * gain * uniform() }""")
LLAMA4 = gt.Epilogue("""
epilogue llama4(acc[row, 2*col], prob[row] = 1) { let gate, up = acc * prob; out h[row, col] = silu(gate) * up }""")
AFFINE = gt.Epilogue("epilogue affine(acc[row, col], b[group, col]) { out y[row, col] = 3 * acc + sin(b) }")
SUMMED = gt.Epilogue("epilogue summed(acc[row, col]) { out total[col] = sum(acc ** 3) }")


def drawn(**shapes):
    random = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=random, dtype=torch.float64) for name, shape in shapes.items()}


def rich(*rows):
    return {"gain": (3, 2), "skip": (*rows, 2), "scale": rows, "beta": (1,)}


def flowing(outputs):
    return outputs[:2] + outputs[3:]


LINEAR, MLP = {"x": (5, 2), "w": (3, 4, 2)}, {"x": (5, 2), "w1": (3, 4, 2), "w2": (3, 2, 2), "prob": (5,)}
MOE, BIASES = MLP | {"x": (3, 2), "prob": (3, 2)}, {"bias1": (3, 4), "bias2": (3, 2)}
CALLS = {
    "plain": (LINEAR, lambda x, w: gt.grouped_linear(x, w, OFFS)),
    "affine": (LINEAR | {"b": (3, 4)}, lambda x, w, b: gt.grouped_linear(x, w, OFFS, AFFINE(b=b))),
    "summed": (LINEAR, lambda x, w: gt.grouped_linear(x, w.mT.contiguous().mT, OFFS, SUMMED)),
    "linear": (LINEAR | rich(5), lambda x, w, **i: flowing(gt.grouped_linear(x, list(w), OFFS, RICH(**i), seed=1))),
    "apply": (
        {"c": (5, 4)} | rich(5),
        lambda c, **i: flowing(gt.apply(RICH(shift=2, **i), c, OFFS, seed=1, pairs="interleave:1")),
    ),
    "mlp": (MLP | BIASES, lambda x, w1, w2, **more: gt.expert_mlp(x, w1, w2, OFFS, gt.swiglu, **more)),
    "mlp that binds prob": (MLP, lambda x, w1, w2, prob: gt.expert_mlp(x, w1, w2, OFFS, LLAMA4(prob=prob))),
    "moe": (MOE, lambda x, w1, w2, prob: gt.moe(x, list(w1), list(w2), IDS, prob, gt.swiglu)),
    "moe that weights its input": (
        MOE | BIASES,
        lambda x, w1, w2, prob, **b: gt.moe(x, w1, w2, IDS, prob, LLAMA4, **b),
    ),
    "moe with everything": (
        MOE | BIASES | rich(3, 2) | {"norm": (2,), "offset": (3, 2)},
        lambda x, w1, w2, prob, bias1, bias2, norm, offset, **i: flowing(
            gt.moe(
                x, w1, w2, IDS, prob, RICH(**i), bias1=bias1, bias2=bias2, post=POST(gain=norm, shift=offset), seed=1
            )
        ),
    ),
}


def problem(name):
    """A function of positional tensors, and values for them."""
    shapes, call = CALLS[name]
    return lambda *values: call(**dict(zip(shapes, values, strict=True))), list(drawn(**shapes).values())


def loss_of(outputs):
    """Its second derivative is not 0, and differs from element to element."""
    y = torch.cat([each.flatten() for each in ([outputs] if isinstance(outputs, torch.Tensor) else outputs)])
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    return (y * torch.arange(len(y), device=y.device).sin() + y.square() / 8).sum()


def penalised(outputs, leaves):
    """The gradients, and those of the loss with a penalty on them."""
    loss = loss_of(outputs)
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return [*(each.detach() for each in first), *torch.autograd.grad(loss + loss_of(first), leaves)]


@pytest.mark.parametrize("name", CALLS)
def test_against_the_ordinary_backward_and_finite_differences(name):
    call, values = problem(name)
    leaves = [value.requires_grad_() for value in values]
    assert_near(penalised(call(*leaves), leaves)[: len(leaves)], torch.autograd.grad(loss_of(call(*leaves)), leaves))
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_with_one_argument_trained_the_others_are_not_saved_and_not_needed(name):
    call, values = problem(name)
    for at, value in enumerate(values):
        leaves = [each.detach().requires_grad_() for each in values]
        alone = [value.detach().requires_grad_() if each is value else each for each in values]
        assert_near(penalised(call(*alone), [alone[at]]), penalised(call(*leaves), [leaves[at]]))


@pytest.mark.parametrize("name", CALLS)
def test_func_grad_of_grad_and_vjp(name):
    call, values = problem(name)
    everything, leaves = tuple(range(len(values))), [value.clone().requires_grad_() for value in values]
    first = torch.func.grad(lambda *values: loss_of(call(*values)), everything)
    second = torch.func.grad(lambda *values: loss_of(call(*values)) + loss_of(first(*values)), everything)
    expected = penalised(call(*leaves), leaves)
    assert_near([*first(*values), *second(*values)], expected)
    assert_near(torch.autograd.grad(loss_of(call(*leaves)) + loss_of(first(*leaves)), leaves), expected[len(values) :])
    loss, pull_back = torch.func.vjp(lambda *values: loss_of(call(*values)), *values)
    with torch.no_grad():
        assert_near(pull_back(torch.ones_like(loss)), expected[: len(values)])


def test_a_third_derivative():
    call, values = problem("moe with everything")

    def gradients(*leaves):
        return torch.autograd.grad(loss_of(call(*leaves)), leaves, create_graph=True)

    assert torch.autograd.gradgradcheck(gradients, [(value / 2).requires_grad_() for value in values], fast_mode=True)


def test_a_gradient_penalty_on_a_layer(device):
    layer, (tokens, ids, weights) = experts(device, bias=True), batch(device)
    leaves = [tokens, weights, *layer.parameters()]
    got = penalised(layer(tokens, ids, weights), leaves)
    assert_near(got, penalised(plain_moe(tokens, layer.w1, layer.w2, ids, weights, layer.bias1, layer.bias2), leaves))
    assert_identical(penalised(layer(tokens, ids, weights), leaves), got)
    assert_identical(penalised(checkpoint(layer, tokens, ids, weights, use_reentrant=False), leaves), got)


def test_a_step_of_meta_learning_through_a_module(device):
    layer, (tokens, ids, weights) = experts(device, bias=True), batch(device)

    def outer_gradients(call):
        def loss(parameters):
            return loss_of(call(parameters))

        def adapted(parameters):
            return loss({name: parameters[name] - 0.01 * d for name, d in torch.func.grad(loss)(parameters).items()})

        return [each.detach() for each in torch.func.grad(adapted)(dict(layer.named_parameters())).values()]

    got = outer_gradients(lambda parameters: torch.func.functional_call(layer, parameters, (tokens, ids, weights)))
    assert_near(got, outer_gradients(lambda parameters: plain_moe(tokens, ids=ids, weights=weights, **parameters)))


def test_offsets_may_come_from_the_cpu_inside_a_transform(device):
    x = torch.ones(5, 8, dtype=torch.bfloat16, device=device)
    got = torch.func.grad(lambda w: gt.grouped_linear(x, w, gt.offsets([2, 3])).sum())(x.new_ones(2, 8, 8))
    assert_identical(got, x.new_tensor([2, 3])[:, None, None].expand(2, 8, 8))


ON_GPU = [pytest.param(name, "cuda", torch.bfloat16, marks=pytest.mark.gpu) for name in ("polynorm", "dropout")]


@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        *((name, "cpu", torch.float64) for name in BY_ROW),
        *((each.values[0], "cpu", torch.bfloat16) for each in ON_GPU),
        *ON_GPU,
    ],
)
def test_row_statistics_and_random_numbers_in_moe(name, device, dtype):
    layer = Layer(name, device, dtype, count=40, cols=72)
    leaves = list(layer.leaves.values())
    assert_near(penalised(layer.ours(), leaves), penalised(layer.plain(), leaves))


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("surrogate(round(x), x) ** 3", lambda x: straight_through(x.round(), x) ** 3),
        ("x * x * detach(x)", lambda x: x * x * x.detach()),
        ("where(x > 0, log(x), x ** 2)", lambda x: torch.where(x > 0, x.abs().log(), x**2)),
        ("where(x > 1, x / row_sum(x ** 2), x ** 3)", lambda x: torch.where(x > 1, x / (x**2).sum(1, True), x**3)),
        ("x * row_max(x) ** 2", lambda x: x * x.amax(1, True) ** 2),
        ("gelu(dropout(x, 0.5))", lambda x: F.gelu(2 * x * (uniform(3, 0, torch.arange(9), 4) >= 0.5))),
    ],
)
def test_hessian_vector_products(text, plain):
    """`hvp` and `jvp` differentiate the backward at a gradient of 0, where no branch of it may vanish."""
    act, (x, v) = (
        gt.Epilogue(f"epilogue f(x[row, col]) {{ out y[row, col] = {text} }}"),
        drawn(x=(9, 4), v=(9, 4)).values(),
    )

    def products(f):
        functional = torch.autograd.functional
        return [
            functional.jvp(f, x, v)[1],
            *(p(lambda x: loss_of(f(x)), x, v)[1] for p in (functional.hvp, functional.vhp)),
        ]

    assert_near(products(lambda x: gt.apply(act, x, seed=3)), products(plain))


def test_a_function_may_first_be_traced_inside_a_transform():
    def act(x, gain):
        return F.layer_norm(F.mish(x), [4]) * gain

    def second(f):
        first = torch.func.grad(lambda *values: loss_of(f(*values)), (0, 1))
        return torch.func.grad(lambda *values: loss_of(first(*values)), (0, 1))(*drawn(x=(3, 4), gain=(4,)).values())

    assert_near(second(lambda x, gain: gt.apply(lambda acc: act(acc, gain), x)), second(act))


def test_an_output_and_an_input_of_other_types_than_the_operands():
    act = gt.Epilogue("epilogue f(acc[row, col], r[row, col]) { out y[row, col]: f32 = acc + r ** 3 }")
    x, w, r = drawn(x=(4, 8), w=(1, 8, 8), r=(4, 8)).values()
    x, w, r = x.bfloat16().requires_grad_(), w.bfloat16(), r.float().requires_grad_()
    got = penalised(gt.grouped_linear(x, w, gt.offsets([4]), act(r=r)), [x, r])
    expected = penalised(x.float() @ w[0].float().T + r**3, [x, r])
    assert_near(got, expected)
    assert_near(got[1:2], expected[1:2])  # as good as float32


def test_a_weight_that_is_nan_counts_for_nothing_if_its_id_is_no_experts():
    call, (x, w1, w2, prob) = problem("moe")
    clean, poisoned = (
        [each.clone().requires_grad_() for each in (x, w1, w2, p)] for p in (prob, prob / (IDS >= 0) * (IDS >= 0))
    )
    assert_identical(penalised(call(*poisoned), poisoned), penalised(call(*clean), clean))


def test_a_mode_sees_the_same_second_derivative():
    """Its operators are given the derived epilogues as text."""
    call, values = problem("moe with everything")
    leaves = [value.requires_grad_() for value in values]
    with FlopCounterMode(display=False):
        got = penalised(call(*leaves), leaves)
    assert_near(got, penalised(call(*leaves), leaves))


def test_a_compiler_leaves_a_transform_to_eager_mode():
    x, gradient = drawn(x=(2, 4))["x"], torch.func.grad(lambda x: gt.apply(gt.silu, x).sum())
    assert_identical(torch.compile(gradient, backend="aot_eager")(x), gradient(x))
    with pytest.raises(NotImplementedError, match="cannot be compiled inside a transform"):
        torch.func.grad(lambda x: torch.ops.grouptile.apply(x, None, "", "", [], "halves", None, None))(x)


FP8 = gt.Epilogue("epilogue f(acc[row, col]) { out h[row, col]: mxfp8 = acc ** 2 }")


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("`precision=`", lambda x, w, q, offs: gt.grouped_linear(x, w, offs, precision="mxfp8")),
        ("`main_grad=True`", lambda x, w, q, offs: gt.grouped_linear(x, w, offs, main_grad=True)),
        ("the quantised `w`", lambda x, w, q, offs: gt.grouped_linear(x, q, offs)),
        ("the quantised output `h`", lambda x, w, q, offs: gt.expert_mlp(x, w, w, offs, FP8)),
    ],
)
def test_what_has_no_second_derivative_is_named(cause, call):
    x, w = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(4, 32), (1, 32, 32)])
    w.main_grad, others = torch.zeros(w.shape), (w, gt.quantize(w, "mxfp8"), gt.offsets([4]))
    with pytest.raises(RuntimeError, match=f"no second derivative with {cause}, so `create_graph=True` cannot"):
        torch.autograd.grad(call(x, *others).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=f"no second derivative with {cause}, so `torch.func` cannot"):
        torch.func.grad(lambda x: call(x, *others).sum())(x)


def test_an_input_that_only_a_proxy_reads_is_named():
    act = gt.Epilogue("epilogue f(x[row, col], code[row, col]) { out y[row, col] = surrogate(code, x) ** 2 }")
    x, code = drawn(x=(2, 4), code=(2, 4)).values()
    with pytest.raises(RuntimeError, match="needs `x`, which the backward pass does not save"):
        penalised(gt.apply(act(code=code), x.requires_grad_()), [x])


@pytest.mark.parametrize(
    ("message", "transformed"),
    [
        ("vmap", lambda f, x: torch.func.jacrev(f)(x)),
        ("forward-mode", lambda f, x: torch.func.jvp(f, (x,), (x,))),
        ("forward-mode", lambda f, x: torch.func.jvp(torch.func.grad(lambda x: f(x).sum()), (x,), (x,))),
    ],
)
def test_other_transforms_are_refused(message, transformed):
    with pytest.raises(RuntimeError, match=f"grouptile .*{message}"):
        transformed(lambda x: gt.apply(gt.silu, x), torch.ones(2, 4))
