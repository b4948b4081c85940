"""`gt.trace` on element-wise functions: the text, values and gradients, and what is refused."""

import copy
import functools
import inspect
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from traced import COLS, body, check, check_both_ways, on, product
from transformers.activations import ACT2FN

import grouptile as gt
from layers import FFN, GROUPS, assert_identical, assert_near, batch, dtype_on, experts, step, with_gradients


def swiglu(gate, up):
    return F.silu(gate) * up


def test_swiglu_is_written_as_a_person_would(device):
    assert str(gt.trace(swiglu)).strip().splitlines() == [
        "epilogue swiglu(acc[row, 2*col]) {",
        "    let gate, up = acc",
        "    out h[row, col] = silu(gate) * up",
        "}",
    ]
    arguments = batch(device)
    expected = step(experts(device, gt.swiglu, bias=True), *arguments)
    for act in (swiglu, gt.trace(swiglu)):
        assert_identical(step(experts(device, act, bias=True), *arguments), expected)


def test_shared_values_get_names_and_brackets_are_kept():
    def function(x):
        s = torch.sigmoid(x)
        return (s - (x - 1)) * (-x) ** 2 / (s * 2) + (x > 0) * 2**-x + torch.sigmoid(x)

    assert body(function) == [
        "let sigmoid_x = sigmoid(x)",
        "let t = -x",
        "let t2 = (sigmoid_x - (x - 1)) * t ** 2 / (sigmoid_x * 2) + (x > 0) * 2 ** t",
        "out h[row, col] = t2 + sigmoid_x",
    ]


def test_a_long_chain_stays_within_the_depth_of_brackets():
    check_both_ways(lambda x: functools.reduce(lambda y, _: torch.sin(y + 1), range(100), x), "cpu")


MODULES = [
    *(nn.CELU(1.5), nn.ELU(), nn.ELU(0.5, inplace=True), nn.GELU(), nn.GELU("tanh"), nn.Hardshrink()),
    *(nn.Hardswish(), nn.Hardswish(inplace=True), nn.Hardtanh(-2, 1), nn.Identity()),
    *(nn.LeakyReLU(0.25), nn.LogSigmoid(), nn.Mish(), nn.Mish(inplace=True), nn.PReLU(), nn.PReLU(COLS), nn.ReLU()),
    *(nn.ReLU(inplace=True), nn.ReLU6(), nn.RReLU().eval(), nn.SELU(), nn.SiLU(), nn.Sigmoid(), nn.Softplus()),
    *(nn.Softplus(2, 5), nn.Softshrink(), nn.Softsign(), nn.Tanh(), nn.Tanhshrink(), nn.Threshold(0.5, -2)),
    *(nn.Dropout().eval(), nn.Sequential(nn.PReLU(), nn.Tanh(), nn.PReLU(COLS))),
]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_activations_of_torch_nn(module, device):
    check_both_ways(on(device, copy.deepcopy(module)), device)


def test_hardsigmoid(device):
    """PyTorch's own backward has 1/6 as a float32, even in float64."""
    check(lambda x: F.relu6(x + 3) / 6, device, act=nn.Hardsigmoid())


@pytest.mark.parametrize("name", sorted(ACT2FN))
def test_activations_of_transformers(name):
    check_both_ways(on("cpu", ACT2FN[name]), "cpu")


def without_gradient(x):
    with torch.no_grad():
        error = x.round() - x
    return (x + error) * x


def clamped_behind_autograd(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y * x


def updated(x):
    y = x.exp2()
    y = y + 1
    y *= 3
    y.sub_(x, alpha=2).clamp_(max=9)
    return y


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) / (x.abs() + 1) + 3 / (x * x + 1) + (x + 9).reciprocal() - x.square(),
    "powers": lambda x: 1.5**x + (x + 8) ** 1.7 + (x + 8).sqrt() + (x + 8).rsqrt() + (x + 8).pow(x / 9),
    "logarithms": lambda x: (x + 8).log() + (x + 8).log2() + (x + 8).log10() + (x + 8).log1p() + (x / 4).expm1(),
    "angles": lambda x: x.sin() * x.cos() + (x / 8).tan() + x.atan() + (x / 4).sinh() + (x / 4).cosh() + x.erf(),
    "rounding": lambda x: x * (x.floor() + x.ceil() + x.round() + x.trunc() + x.sign() + x.frac()),
    "quotients": lambda x: x * (x.detach() // 2 + x.div(3, rounding_mode="trunc")),
    "clamps": lambda x: x.clamp(-1, 2) + x.clamp(min=0) * x.clamp_max(1) + x.clamp(-x, x * x + 9),
    "ties": lambda x: torch.maximum(x, -x + 1) + torch.min(x, x * x),
    "masks": lambda x: torch.where((x > 1) & ~(x >= 3) | (x == -2), x, 0.5).masked_fill((x < -5) ^ (x != -6), 2),
    "sums of masks": lambda x: x * ((x > 0) + (x > 1)) + x * ((x > 0).float() + (x > 1).int()),
    "casts": lambda x: x.double().to(x.dtype).to(x.device).contiguous() * x.long() + x.bool() * x.type_as(x),
    "constants": lambda x: x * torch.full_like(x, 3) + torch.ones_like(x) - x.new_zeros(()) + torch.tensor(0.5),
    "fused": lambda x: x.addcmul(x, x, value=2).addcdiv(x, x + 8).lerp(x, 0.25),
    "views": lambda x: x[..., None].squeeze(-1)[:, : x.shape[1]].view(x.shape).reshape(-1, x.size(-1)).expand_as(x),
    "columns": lambda x: x * x.shape[-1] + (x.size(1) - 8) ** -0.5,
    "straight through": lambda x: x * (x + (x.round() - x).detach()) + x.data * x,
    "no_grad": without_gradient,
    "in place under no_grad": clamped_behind_autograd,
    "in place": updated,
    "built in": torch.tanh,
    "operator": lambda x: torch.ops.aten.mul.Tensor(torch.ops.aten.silu(x), x),
    "partial": functools.partial(F.leaky_relu, negative_slope=0.125),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, device):
    check_both_ways(FUNCTIONS[name], device)


def test_the_columns_are_never_a_number():
    act = gt.trace(lambda x: x / x.shape[-1])
    assert "x / cols" in str(act)
    for width in (8, 40):
        check(lambda x: x / x.shape[-1], "cpu", act=act, width=width)


def test_a_cast_to_a_narrow_type_rounds():
    c = torch.linspace(-3, 3, 64).view(8, 8)
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        assert_identical(gt.apply(lambda x, dtype=dtype: x.to(dtype).float(), c), c.to(dtype).float())


def snake(x, *, alpha, beta=2.0, is_squared=True):
    wave = torch.sin(alpha * x)
    return F.leaky_relu(x, 0.5) + (wave**2 if is_squared else wave) / beta


@pytest.mark.parametrize("axes", ["", "group", "col", "row", "group, col", ("row", "col")])
def test_keyword_only_parameters_are_inputs(axes, device):
    act, c = gt.trace(snake, axes={"alpha": axes}), product(device)
    names = axes.replace(",", "").split() if isinstance(axes, str) else axes
    assert act.inputs == ("x", "alpha", "beta") and "beta = 2)" in str(act)
    shape = [{"group": 3, "row": len(c), "col": COLS}[axis] for axis in names]
    alpha = (torch.arange(math.prod(shape)).view(shape) % 5 / 4 + 0.25).to(c).requires_grad_()
    offs, groups = torch.tensor([2, 6, 9], device=device), torch.tensor([0, 0, 1, 1, 1, 1, 2, 2, 2], device=device)
    by_row = alpha[groups] if "group" in names else alpha
    by_row = by_row[:, None] if names and "col" not in names else by_row
    expected = with_gradients(snake(c.double(), alpha=by_row.double()).to(c.dtype), [c, alpha])
    assert_near(with_gradients(gt.apply(act(alpha=alpha), c, offs), [c, alpha]), expected)


def test_an_input_may_stand_where_pytorch_takes_a_number():
    def function(x, *, slope=0.25, cap=3):
        return F.hardtanh(F.leaky_relu(x, slope).clamp(max=cap), -1.0, 9.0)

    check(functools.partial(function, slope=0.5, cap=2), "cpu", act=gt.trace(function)(slope=0.5, cap=2))


def test_names_that_the_language_uses_are_changed():
    def let(h, *, out, silu, cols, dh, β):
        return F.silu(h) * out + silu + cols * h.shape[-1] + dh * β

    act = gt.trace(let)
    assert (act.name, act.inputs) == ("let_", ("h2", "out_", "silu2", "cols_", "dh", "β"))
    bound = act(out_=2, silu2=3, cols_=4, dh=5, β=6)
    check(functools.partial(let, out=2, silu=3, cols=4, dh=5, β=6), "cpu", act=bound)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(COLS))
        self.inner = nn.PReLU()
        self.register_buffer("shift", torch.tensor(0.5))

    def forward(self, gate, up):
        first, second = self.weight
        return (first * self.inner(gate) + self.weight[-1] * up * second) * F.softplus(self.gain) + self.shift.data


def test_a_modules_tensors_are_inputs(device):
    module = on(device, Mixture())
    act = gt.trace(module)
    assert act.inputs == ("acc", "weight_0", "weight_1", "inner_weight", "gain", "shift")
    assert "softplus(gain)" in str(act)
    check_both_ways(module, device, halves=True)
    module.load_state_dict({name: 2 * tensor for name, tensor in module.state_dict().items()}, assign=True)
    check(module, device, halves=True, act=act)


def test_a_traced_module_is_copied_with_its_epilogue():
    module = on("cpu", Mixture())
    for twin, act in (
        copy.deepcopy((module, gt.trace(module))),
        pickle.loads(pickle.dumps((module, gt.trace(module)))),
    ):
        check(twin, "cpu", halves=True, act=act)


def chunked(x):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def sliced(x):
    half = x.shape[-1] // 2
    return x[..., :half].sigmoid() * x[:, half:] / half


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Parameter(torch.ones(COLS)), nn.Parameter(torch.ones(COLS // 2))

    def forward(self, x):
        return F.glu(x + self.before) * self.after


@pytest.mark.parametrize("function", [chunked, sliced, nn.GLU(), Shifted(), lambda x: swiglu(*x.tensor_split(2, 1))])
def test_a_function_may_split_its_argument_in_halves(function, device):
    check_both_ways(on(device, function) if isinstance(function, nn.Module) else function, device)


def test_a_function_may_take_alternate_columns(device):
    def function(x):
        return x[..., ::2].relu() * (x.clamp(max=5)[..., 1::2] + 1)

    check_both_ways(function, device, pairs="interleave:1")


def test_a_split_must_agree_with_the_layout():
    def alternate(x):
        return x[..., ::2] * x[..., 1::2]

    c, offs = product("cpu"), torch.tensor([9])
    for act in (alternate, gt.trace(alternate), pickle.loads(pickle.dumps(gt.trace(alternate)))()):
        with pytest.raises(ValueError, match="`pairs` is 'halves'; expected 'interleave:1'"):
            gt.apply(act, c)
    with pytest.raises(ValueError, match="`pairs` is 'interleave:4'; expected 'halves'"):
        gt.nn.Experts(GROUPS, 8, FFN, chunked, pairs="interleave:4")
    with pytest.raises(ValueError, match="expected 'interleave:1'"):
        gt.Step(offs, gt.trace(alternate))


@pytest.mark.parametrize(
    "family, name",
    [
        ("gpt_oss", "GptOssExperts"),
        ("deepseek_v4", "DeepseekV4Experts"),
        ("step3p7", "Step3p7Experts"),
        ("minimax_m3_vl", "MiniMaxM3VLExperts"),
        ("mixtral", "MixtralExperts"),
    ],
)
def test_gates_of_transformers(family, name):
    kind = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    layer.act_fn, layer.alpha, layer.limit, layer.swiglu_alpha, layer.swiglu_limit = nn.SiLU(), 1.7, 3.0, 1.7, 3.0
    check_both_ways(layer._apply_gate, "cpu", pairs="interleave:1" if family == "gpt_oss" else "halves")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def changed_through_a_view(x):
    x.detach().mul_(2)
    return x + 1


@torch.overrides.wrap_torch_function(lambda x: (x,))
def opaque(x):
    return x


MATRIX = torch.ones(COLS, COLS)
REFUSED = [
    (lambda x: x @ x.T, "T", "has no `aten.permute"),
    (lambda x: F.linear(x, MATRIX), "linear", "neither one element nor one for each column"),
    (lambda x: x.cumsum(-1), "cumsum", "has no `aten.cumsum"),
    (lambda x: x * x.sort(-1).values, "sort", "has no `aten.sort"),
    (lambda x: x - x.max(-1, keepdim=True).values, "max", "use `amax`"),
    (lambda x: x if x.sum() > 0 else -x, "bool", "use `torch.where`"),
    (lambda x: x / math.sqrt(x.shape[-1]), "float", r"`\*\* 0.5`"),
    (lambda x: x * x.abs().max().item(), "item", "cannot see a traced value"),
    (lambda x: x / x.shape[0], "truediv", "the number of rows"),
    (lambda x: x.softmax(0), "softmax", "the last dimension alone"),
    (lambda x: x - x.mean(), "mean", "the last dimension alone"),
    (lambda x: x - x.mean(-1), "sub", r"\(cols\) must match .* \(rows\)|broadcast"),
    (lambda x: x.amax(-1), "amax", "a value for each row and column"),
    (lambda x: x[..., :8], "getitem", "can be split"),
    (lambda x: x[:4], "getitem", "can be split"),
    (lambda x: x.chunk(3, -1)[0], "chunk", "can be split"),
    (lambda x: x.chunk(2, -1)[0] * x[:, ::2], "getitem", "in one way"),
    (lambda gate, up: gate[:, ::2] * up[:, ::2], "getitem", "can be split"),
    (lambda x: F.glu(x.softmax(-1)), "softmax", "gate or up, and not both"),
    (lambda x: F.glu(F.dropout(x)), "dropout", "one number for each element"),
    (lambda x: x * torch.randn_like(x), "randn_like", "has no `aten.randn_like"),
    (lambda x: x.view(torch.int32).float(), "view", "has no `aten.view.dtype"),
    (lambda x: opaque(x) + 1, "opaque", "not one of PyTorch's own functions"),
    (lambda x: torch.exp(x, out=x), "exp", "has no `aten.exp.out"),
    (lambda x: Reversed.apply(x) * 2, "autograd.Function", "its backward cannot be traced"),
    (lambda x: x * isinstance(x, torch.Tensor), "isinstance", "whether a value is a tensor"),
    (lambda x: x * torch.is_tensor(x), "isinstance", "whether a value is a tensor"),
]


@pytest.mark.parametrize("function, operator, reason", REFUSED)
def test_a_refusal_names_the_operator_and_the_line(function, operator, reason):
    line = function.__code__.co_firstlineno
    for attempt in (gt.trace, lambda act: gt.apply(act, product("cpu"))):
        with pytest.raises(ValueError, match=f"cannot trace `{operator}`: .*({reason})") as caught:
            attempt(function)
        assert f'File "{__file__}", line {line}, in <lambda>' in str(caught.value)


def test_a_refusal_in_full():
    with pytest.raises(ValueError) as caught:
        gt.trace(changed_through_a_view)
    assert str(caught.value).splitlines() == [
        "cannot trace `add`: it reads a tensor that was changed in place through another view",
        f'  File "{__file__}", line {inspect.getsourcelines(changed_through_a_view)[1] + 2}, in changed_through_a_view',
        "    return x + 1",
    ]


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (("relu",), TypeError, "`function` is a str; expected a function or a module"),
        ((nn.ReLU,), TypeError, "`function` is a type"),
        ((lambda a, b, c: a,), TypeError, "needs 3 positional arguments"),
        ((lambda x: (x, x),), TypeError, "returns a tuple"),
        ((snake, ["alpha"]), TypeError, "`axes` is a list"),
        ((snake, {"gamma": "col"}), ValueError, "`axes` has `gamma`, which is no keyword-only parameter"),
        ((snake, {"alpha": "col, group"}), ValueError, "expected `row` or `group`, then `col`"),
        ((lambda x: x * MATRIX[0],), ValueError, "closes over or makes a tensor"),
        ((nn.Linear(COLS, COLS),), ValueError, r"`weight` has shape \[24, 24\]; expected one element, or \[cols\]"),
        ((lambda x, *, total: total.add_(1) * x,), ValueError, "cannot change its inputs"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gt.trace(*arguments)


def test_tracing_ignores_the_modes_around_it(device):
    expected = str(gt.trace(without_gradient))
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast(device), lambda: torch.device("meta")):
        with mode():
            assert str(gt.trace(without_gradient)) == expected
    assert gt.apply(gt.trace(without_gradient), product(device)).dtype == dtype_on(device)
