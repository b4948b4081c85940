"""Each operator and function of the language at edge values, against PyTorch in float64.

A value may be off by 8 roundings of itself and of its argument, so one that is tiny must still have its digits. A
gradient has a floor as well, since 1 - y and the like cancel.
"""

import math
import operator

import pytest
import torch
from oracle import ROUNDINGS, Near, assert_near, unit, wide
from torch.nn import functional as F

import grouptile as gt

FINITE = [0, 2**-30, 2**-10, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 20, 21, 100]
EDGES = torch.tensor([*FINITE, *(-float(value) for value in FINITE), math.inf, -math.inf, math.nan])
FEW = torch.tensor([0, 0.5, 1, 2, 3, -0.5, -1, -2, -3, math.inf, -math.inf, math.nan])
U = unit(torch.float32)

DIFFERENTIABLE = {
    "a + b": operator.add,
    "a - b": operator.sub,
    "a * b": operator.mul,
    "a / b": operator.truediv,
    "a ** b": torch.pow,
    "a ** 3": lambda a: a**3,
    "a ** -2": lambda a: a**-2,
    "a ** 0.5": lambda a: a**0.5,
    "a ** 1.5": lambda a: a**1.5,
    "-a": torch.neg,
    "abs(a)": torch.abs,
    "min(a, b)": torch.minimum,
    "max(a, b)": torch.maximum,
    "clamp(a, b, c)": torch.clamp,
    "where(a, b, c)": lambda a, b, c: torch.where(a != 0, b, c),
    "exp(a)": torch.exp,
    "exp2(a)": torch.exp2,
    "expm1(a)": torch.expm1,
    "log(a)": torch.log,
    "log2(a)": torch.log2,
    "log1p(a)": torch.log1p,
    "sqrt(a)": torch.sqrt,
    "rsqrt(a)": torch.rsqrt,
    "sin(a)": torch.sin,
    "cos(a)": torch.cos,
    "atan(a)": torch.atan,
    "tanh(a)": torch.tanh,
    "erf(a)": torch.erf,
    "sigmoid(a)": torch.sigmoid,
    "softplus(a)": F.softplus,
    "relu(a)": F.relu,
    "elu(a)": F.elu,
    "elu(a, 0.5)": lambda a: F.elu(a, 0.5),
    "leaky_relu(a)": F.leaky_relu,
    "leaky_relu(a, 0.25)": lambda a: F.leaky_relu(a, 0.25),
    "silu(a)": F.silu,
    "gelu(a)": F.gelu,
    "gelu_tanh(a)": lambda a: F.gelu(a, approximate="tanh"),
}
STEPS = {
    "a < b": operator.lt,
    "a <= b": operator.le,
    "a > b": operator.gt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "a != b": operator.ne,
    "a and b": torch.logical_and,
    "a or b": torch.logical_or,
    "not a": lambda a, _: a == 0,
    "-1 < a <= b": lambda a, b: (a > -1) & (a <= b),
    "sign(a)": lambda a, _: a.sign(),
    "floor(a)": lambda a, _: a.floor(),
    "ceil(a)": lambda a, _: a.ceil(),
    "round(a)": lambda a, _: a.round(),
    "detach(a)": lambda a, _: a,
}


def evaluate(expression, names, points, device):
    """The expression's value at each point, and its derivative by each of the names."""
    inputs = ", ".join(f"{name}[row, col]" for name in names)
    epilogue = gt.Epilogue(f"epilogue primitive({inputs}) {{ out y[row, col] = {expression} }}")
    leaves = [column[:, None].repeat(1, 8).to(device).requires_grad_() for column in points]
    y = gt.apply(epilogue(**dict(zip(names[1:], leaves[1:], strict=True))), leaves[0])
    return [result[:, 0] for result in (y, *torch.autograd.grad(y, leaves, torch.ones_like(y)))]


@pytest.mark.parametrize("expression", DIFFERENTIABLE)
def test_value_and_gradient(expression, device):
    names = "abc" if ", c" in expression else "ab" if " b" in expression else "a"
    points = [EDGES] if names == "a" else torch.cartesian_prod(*[FEW] * len(names)).unbind(1)
    got, *gradients = evaluate(expression, names, points, device)

    leaves = [wide(column).requires_grad_() for column in points]
    y = DIFFERENTIABLE[expression](*leaves)
    slopes = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
    y, a = y.detach(), leaves[0].detach()
    moved = sum((leaf.detach() * slope).abs().nan_to_num(0, 0) for leaf, slope in zip(leaves, slopes, strict=True))
    cancelled = a.abs().nan_to_num(0, 0) if expression.startswith("gelu") else 0
    flushed = torch.finfo(torch.float32).tiny * (1 + a.abs().nan_to_num(0, 0))
    assert_near(got, Near(y, 8 * U * (y.abs() + moved + cancelled) + flushed), expression)
    for name, gradient, slope in zip(names, gradients, slopes, strict=True):
        assert_near(gradient, Near(slope, ROUNDINGS * U * (slope.abs() + 1)), f"d({expression})/d{name}")


def test_steps_are_exact_and_have_no_gradient(device):
    # The row's `which` picks the expression, so that one kernel serves them all.
    chosen = "0"
    for index, expression in enumerate(STEPS):
        chosen = f"where(which == {index}, {expression}, {chosen})"
    which, a, b = torch.cartesian_prod(torch.arange(float(len(STEPS))), EDGES, EDGES).unbind(1)
    results = evaluate(chosen, ["a", "b", "which"], [a, b, which], device)
    for index, (expression, function) in enumerate(STEPS.items()):
        got, *gradients = (result.cpu()[which == index] for result in results)
        assert_near(got, Near.exactly(function(a[which == index], b[which == index])), expression)
        assert not torch.stack(gradients).any(), expression


def test_surrogate_has_one_value_and_another_gradient(device):
    y, da, db = evaluate("surrogate(round(a), 3 * b)", "ab", [EDGES, EDGES.flip(0)], device)
    assert_near(y, Near.exactly(EDGES.round()))
    assert (da == 0).all()
    assert (db == 3).all()


def test_the_branch_not_taken_gives_no_gradient(device):
    a = torch.tensor([-4, -0.0, 0, -math.inf, math.nan, 4])
    y, da = evaluate("where(a > 0, sqrt(a) + 1 / a, 7)", "a", [a], device)
    assert y.tolist() == pytest.approx([7, 7, 7, 7, 7, 2.25], rel=8 * U)
    assert da.tolist() == pytest.approx([0, 0, 0, 0, 0, 0.1875], rel=8 * U, abs=0)


def test_constants(device):
    y, _ = evaluate("where(a == 0, pi, where(a == 1, cols, -inf))", "a", [torch.arange(3.0)], device)
    assert_near(y, Near.exactly([math.pi, 8, -math.inf]))


def value_of(expression, device, **columns):
    (_, first), *others = columns = [(name, column.view(-1, 8).to(device)) for name, column in columns.items()]
    inputs = ", ".join(f"{name}[row, col]" for name, _ in columns)
    epilogue = gt.Epilogue(f"epilogue value({inputs}) {{ out y[row, col] = {expression} }}")
    return gt.apply(epilogue(**dict(others)), first).view(-1).cpu()


def test_a_quotient_is_exact_where_it_can_be_and_else_all_but_correctly_rounded(device):
    random = torch.Generator().manual_seed(0)
    whole, other = torch.randint(1, 4096, (2, 2**16), generator=random).float()
    scale = 2.0 ** torch.randint(-140, 100, (2**16,), generator=random).double()
    a, b = ((part * scale).float() for part in (whole * other, other))
    assert torch.equal(value_of("a / b", device, a=a, b=b), whole)

    a, b = torch.randn(2, 2**16, generator=random) * 2.0 ** torch.randint(-50, 50, (2, 2**16), generator=random)
    steps = (value_of("a / b", device, a=a, b=b).view(torch.int32) - (a / b).view(torch.int32)).abs()
    assert steps.max() <= 1 and steps.sum() <= 2


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_keep_their_digits_far_from_0_and_stay_bounded(name, device):
    a = torch.randn(2**16, generator=torch.Generator().manual_seed(0)).sign() * torch.logspace(-3, 7, 2**16)
    assert (value_of(f"{name}(a)", device, a=a) - getattr(torch, name)(a.double())).abs().max() <= 2e-7
    assert value_of(f"{name}(a)", device, a=torch.logspace(7, 38, 2**10)).abs().max() <= 1 + 2 * U


def test_log1p_keeps_its_digits_on_both_sides_of_0(device):
    a = torch.cat([-torch.logspace(-30, -1e-3, 2**15), torch.logspace(-30, 30, 2**15), torch.linspace(-0.9, 3, 2**15)])
    expected = a.double().log1p()
    assert_near(value_of("log1p(a)", device, a=a), Near(expected, 8 * U * expected.abs()))


def finite_values(dtype):
    codes = torch.arange(2 ** (8 * dtype.itemsize - 1), dtype=torch.int16 if dtype.itemsize == 2 else torch.uint8)
    values = codes.view(dtype).double()
    return values[values.isfinite()]


NARROW_TYPES = {
    "to_bf16": finite_values(torch.bfloat16),
    "to_f16": finite_values(torch.float16),
    "to_e4m3": finite_values(torch.float8_e4m3fn),
    "to_e5m2": finite_values(torch.float8_e5m2),
    "to_e2m1": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64),
}


@pytest.mark.parametrize("name", NARROW_TYPES)
def test_rounding_takes_ties_to_even_saturates_and_passes_the_gradient(name, device):
    values = NARROW_TYPES[name]
    low, high, ties = values[:-1].float(), values[1:].float(), ((values[:-1] + values[1:]) / 2).float()
    beyond = torch.tensor([1.003 * values[-1], torch.finfo(torch.float32).max, math.inf]).float()
    a = torch.cat([high, ties.nextafter(low), ties, ties.nextafter(high), beyond])
    even = low.where(torch.arange(len(low)) % 2 == 0, high)
    expected = torch.cat([high, low, even, high, high[-1].expand(3)])
    y, da = evaluate(f"{name}(a)", "a", [torch.cat([a, -a, torch.tensor([math.nan])])], device)
    assert torch.equal(y[:-1].cpu().view(torch.int32), torch.cat([expected, -expected]).view(torch.int32))
    assert y[-1].isnan() and (da == 1).all()
