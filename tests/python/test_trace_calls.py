"""A function or a module as `act`: no change is missed, and it works wherever an epilogue does."""

import copy
import functools
import itertools
import math
import pickle
import types

import numpy as np
import pytest
import torch
from test_trace import FUNCTIONS, MODULES, Mixture, Reversed, chunked, swiglu, without_gradient
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from traced import COLS, check, on, product

import grouptile as gt
from grouptile._trace.calls import resolve
from grouptile._trace.recording import Recording
from layers import FFN, GROUPS, HIDDEN, assert_identical, assert_near, batch, experts, step, with_gradients

SCALE = 1.0


def by_global():
    return lambda x: x * SCALE, lambda value: globals().update(SCALE=value)


def by_cell():
    scale = 1.0

    def helper(x):
        return x * scale

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: helper(x).tanh(), change


def by_default():
    def function(x, shift=0.0):
        return x + shift

    return function, lambda value: setattr(function, "__defaults__", (value,))


def by_keyword_default():
    def function(x, *, scale=1.0):
        return x * scale

    return function, lambda value: function.__kwdefaults__.update(scale=value)


def by_partial():
    function = functools.partial(F.elu, alpha=1.0)
    return function, lambda value: function.keywords.update(alpha=value)


def by_nested_module():
    module = nn.Sequential(nn.Tanh(), nn.LeakyReLU())
    return module, lambda value: setattr(module[1], "negative_slope", value)


def by_config():
    config = types.SimpleNamespace(limits={"high": [np.float32(1)]})
    return lambda x: config.limits["high"][0] * x, lambda value: config.limits.update(high=[np.float32(value)])


def by_item():
    limit = torch.ones(())
    return lambda x: x.clamp(max=limit.item()), limit.fill_


def by_branch():
    state = {}
    return lambda x: x.sin() if state["value"] > 2 else x.cos(), lambda value: state.update(value=value)


def by_fixed_number():
    module = nn.Hardtanh()  # which compares its two limits
    return module, lambda value: setattr(module, "max_val", value)


NUMBERS = [by_global, by_cell, by_keyword_default, by_partial, by_nested_module]
# Dynamo has no number for these, or in the case of a positional default, misses its change in any function.
EAGER_NUMBERS = [by_default, by_config, by_item]
OTHERS = [by_branch, by_fixed_number]
VALUES = (1.5, 2.5, 3.25, 1.5, 0.75)


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def epilogue_of(function):
    return resolve(function, torch.ones(()), "halves").epilogue


@pytest.mark.parametrize("make", NUMBERS + EAGER_NUMBERS + OTHERS)
def test_a_change_is_never_missed(make, device):
    function, change = make()
    for value in VALUES:
        change(value)
        check(function, device)


@pytest.mark.parametrize("make", NUMBERS + OTHERS)
@pytest.mark.parametrize("dynamic", [None, True])
def test_nor_in_a_compiled_graph(make, dynamic, compiler):
    (function, change), c = make(), product("cpu")
    compiled = torch.compile(lambda c: gt.apply(function, c), fullgraph=True, dynamic=dynamic, backend=compiler)
    for value in VALUES:
        change(value)
        assert_near(with_gradients(compiled(c), [c]), with_gradients(function(c), [c]))


@pytest.mark.parametrize("make", NUMBERS + EAGER_NUMBERS)
def test_a_changing_number_becomes_an_input(make):
    (function, change), seen = make(), set()
    for value in range(20):
        change(value / 8)
        seen.add(epilogue_of(function))
    assert len(seen) <= 2


def test_a_changing_number_stops_recompiling_the_graph(compiler):
    (function, change), c = by_cell(), product("cpu")
    compiled = torch.compile(lambda c: gt.apply(function, c), fullgraph=True, backend=compiler)
    for value in range(6):
        change(value + 0.5)
        assert_near([compiled(c)], [function(c).detach()])
    assert compiler.frame_count <= 3


def test_a_function_with_state_runs_once_in_each_call():
    ticks, c = itertools.count(), product("cpu")
    for tick in range(4):
        assert_identical(gt.apply(lambda x: x + next(ticks), c), c + tick)


def test_numbers_that_are_settings_stay_numbers():
    for dim, power in ((-1, 2), (1, 3), (-1, 0.5)):
        text = str(epilogue_of(lambda x: x.chunk(2, dim)[0] ** power))  # noqa: B023
        assert f"gate ** {power}" in text


def test_the_sign_of_zero_and_nan():
    c = torch.ones(1, 8)
    for value in (0.0, -0.0, 0.0, float("nan"), float("inf"), -0.0):
        torch.testing.assert_close(gt.apply(lambda x: x / value, c), c / value, equal_nan=True)  # noqa: B023


def test_tensors_that_it_closes_over_get_gradients(device):
    c, wide = product(device), torch.float64 if device == "cpu" else torch.float32
    gain = torch.linspace(1, 2, COLS, dtype=wide, device=device)[None].requires_grad_()
    beta = torch.tensor(0.5, dtype=wide, requires_grad=True)  # on the CPU, as PyTorch allows

    def function(x):
        return gain * x * torch.sigmoid(beta.exp() * x) + gain

    for _ in range(2):
        leaves = [c, gain, beta]
        expected = with_gradients(function(c.double()).to(c.dtype), leaves)
        assert_near(with_gradients(gt.apply(function, c), leaves), expected)
        beta.data += 1


def test_a_tensor_must_not_change_after_its_use(compiler):
    scale, c = torch.ones((), dtype=torch.float64), product("cpu")

    def function(x):
        y = x * scale
        scale.add_(1)
        return y

    assert_identical(torch.compile(lambda c: gt.apply(function, c), fullgraph=True, backend=compiler)(c), c)
    with pytest.raises(ValueError, match="changes a tensor in place after using it"):
        gt.apply(function, c)


def test_a_value_kept_from_an_earlier_call_is_refused():
    kept, c = [], product("cpu")

    def function(x):
        kept.append(x)
        return x + kept[0]

    gt.apply(function, c)
    with pytest.raises(ValueError, match="from an earlier call"):
        gt.apply(function, c)


def test_a_parameter_of_the_wrong_size_is_named():
    with pytest.raises(ValueError, match=r"weight.*\[5\]"):
        gt.apply(nn.PReLU(5), product("cpu"))


def test_every_call_takes_a_function(device):
    layer, (tokens, ids, weights) = experts(device), batch(device)
    offs = gt.offsets([10, 0, 20, 7], device)
    for call in (
        lambda act: gt.grouped_linear(tokens, layer.w1, offs, act),
        lambda act: gt.expert_mlp(tokens, layer.w1, layer.w2, offs, act, prob=weights[:, 0]),
        lambda act: gt.moe(tokens, layer.w1, layer.w2, ids, weights, act),
    ):
        leaves = [tokens, layer.w1]
        assert_identical(with_gradients(call(swiglu), leaves), with_gradients(call(gt.swiglu), leaves))
        with pytest.raises(TypeError, match="`act` is a str; expected an Epilogue, a function or a module"):
            call("silu")


def test_a_step_takes_a_function(device):
    layer, tokens, offs = experts(device), batch(device)[0].detach(), gt.offsets([10, 0, 20, 7], device)
    assert_identical(gt.Step(offs, swiglu).fc1(tokens, layer.w1), gt.Step(offs, gt.swiglu).fc1(tokens, layer.w1))


def plain(layer, function):
    def call(tokens, ids, weights):
        c = torch.einsum("th,gnh->tgn", tokens.double(), layer.w1.double())
        y = torch.einsum("tgf,ghf->tgh", function(*c.chunk(2, -1)), layer.w2.double())
        return (y.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1).to(tokens.dtype)

    return call


def mixed(device, wrap=lambda module: module):
    return experts(device, wrap(on(device, Smooth())))


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.power = nn.Parameter(torch.ones(FFN)), 1.0

    def reset_parameters(self):
        nn.init.constant_(self.weight, 0.5)

    def forward(self, gate, up):
        return F.silu(gate * self.power) * up * (self.weight if self.training else 2 * self.weight)


@pytest.mark.parametrize("wrap, child", [(lambda module: module, "act_fn"), (gt.trace, "act_module")])
def test_experts_train_a_modules_parameters(wrap, child, device):
    layer, arguments = mixed(device, wrap), batch(device)
    assert list(layer.state_dict()) == ["w1", "w2", f"{child}.weight"]
    expected = step(layer, *arguments, call=plain(layer, getattr(layer, child)))
    assert_near(step(layer, *arguments), expected)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(step(twin, *arguments), step(layer, *arguments))


def test_experts_follow_their_module(device):
    layer, arguments = mixed(device), batch(device)
    for change in (lambda: None, layer.eval, lambda: setattr(layer.act_fn, "power", 1.7)):
        change()
        assert_near(step(layer, *arguments), step(layer, *arguments, call=plain(layer, layer.act_fn)))


def test_experts_learn_keyword_only_parameters(device):
    def function(gate, up, *, beta):
        return gate * torch.sigmoid(beta * gate) * up

    layer, arguments = experts(device, function, learnable={"beta": 1.5}), batch(device)
    reference = plain(layer, functools.partial(function, beta=layer.act_inputs["beta"]))
    assert_near(step(layer, *arguments), step(layer, *arguments, call=reference))
    with pytest.raises(ValueError, match="`learnable` has `alpha`, which is no keyword-only parameter"):
        experts(device, function, learnable={"alpha": 1.5})


def test_experts_on_the_meta_device():
    with torch.device("meta"):
        layer = gt.nn.Experts(GROUPS, HIDDEN, FFN, Smooth(), dtype=torch.float64)
    arguments = batch("cpu")
    assert layer(*(each.to("meta") for each in arguments)).shape == arguments[0].shape
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.act_fn.weight.eq(0.5).all()
    assert_near([layer(*arguments)], [plain(layer, layer.act_fn)(*arguments).detach()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    layer, arguments = mixed(device), batch(device)
    twin = copy.deepcopy(layer)
    checkpoint(layer, *arguments, use_reentrant=reentrant).sum().backward()
    twin(*arguments).sum().backward()
    assert_identical([each.grad for each in layer.parameters()], [each.grad for each in twin.parameters()])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_does_not_lose_the_next_calls(mode, device):
    def function(x):
        return without_gradient(x) + 0.375

    with mode():
        y = gt.apply(function, product(device))
    assert_identical(y, gt.apply(function, product(device)).detach())
    check(function, device)


def test_autocast(device):
    arguments = batch(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (experts(device, act, dtype=torch.float32)(*arguments) for act in (chunked, gt.swiglu))
    assert ours.dtype == torch.bfloat16
    assert_identical(ours, theirs)


@pytest.mark.parametrize("wrap", [lambda module: module, gt.trace])
def test_a_compiled_layer(wrap, device, compiler):
    layer, arguments = experts(device, wrap(on(device, Mixture()))), batch(device)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for _ in range(2):
        assert_near(step(layer, *arguments, call=compiled), step(layer, *arguments))
        layer.eval()


@pytest.mark.parametrize("function", [*MODULES, nn.Hardsigmoid(), *FUNCTIONS.values()])
def test_a_compiler_records_what_eager_mode_does(function, compiler):
    c = product("cpu")
    is_whole = function is not FUNCTIONS["masks"]  # Dynamo breaks its graph at `~`
    compiled = torch.compile(lambda c: gt.apply(function, c), fullgraph=is_whole, backend=compiler)
    assert_near(with_gradients(compiled(c), [c]), with_gradients(gt.apply(function, c), [c]))


def test_a_function_made_inside_a_compiled_checkpoint(device):
    layer, arguments = mixed(device), batch(device)

    def forward(tokens, ids, weights):
        def act(x):
            gate, up = x.chunk(2, -1)
            return layer.act_fn.weight * without_gradient(gate) * up.type_as(x) / x.shape[-1]

        return gt.moe(tokens, layer.w1, layer.w2, ids, weights, act)

    torch._dynamo.reset()
    compiled = torch.compile(lambda *given: checkpoint(forward, *given, use_reentrant=False), fullgraph=True)
    assert_near(step(layer, *arguments, call=compiled), step(layer, *arguments, call=forward))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer, arguments = mixed("cpu"), batch("cpu")
    assert_identical(torch.export.export(layer, arguments, strict=strict).module()(*arguments), layer(*arguments))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.cumsum(-1), r"cannot trace `cumsum`.*\n.*test_trace_calls.py"),
        (lambda x: Reversed.apply(x) * 2, "cannot trace `autograd.Function`"),
        (lambda x: x * isinstance(x, torch.Tensor), "cannot trace `isinstance`"),
        (lambda x: x if (x > 0).all() else -x, "cannot trace `bool`"),
    ],
)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiler_refuses_the_same(function, message, fullgraph, compiler):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda c: gt.apply(function, c), fullgraph=fullgraph, backend=compiler)(product("cpu"))


def test_defaults_of_a_function_made_in_the_graph_are_not_parameters(compiler):
    def forward(c):
        return gt.apply(lambda x, scale=2: x * scale, c) + gt.apply(lambda gate, up: gate * up, c).repeat(1, 2)

    compiled, c = torch.compile(forward, fullgraph=True, backend=compiler), product("cpu")
    assert_identical(compiled(c), forward(c))


def test_a_graph_break_inside_the_function(compiler):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y * x * 3

    c = product("cpu")
    compiled = torch.compile(lambda c: gt.apply(function, c), backend=compiler)
    assert_near(with_gradients(compiled(c), [c]), with_gradients(function(c), [c]))


def test_a_self_contained_function_runs_again_only_when_a_number_changes(monkeypatch):
    runs, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *arguments: runs.append(0) or run(*arguments))
    c = torch.linspace(-2, 2, 8, dtype=torch.float64)

    def function(x, *, shift=1.0):
        return torch.nn.functional.silu(x).tanh() * gain + shift * math.pi

    for gain, shift, total in ((2.0, 1.0, 1), (2.0, 1.0, 1), (3.0, 1.0, 2), (3.0, 1.0, 2), (3.0, 0.5, 3)):  # noqa: B007
        function.__kwdefaults__ = {"shift": shift}
        torch.testing.assert_close(gt.apply(function, c), function(c))
        assert len(runs) == total


def test_a_function_that_reads_pytorchs_state_runs_in_every_call():
    def function(x):
        return x * torch.randint(2**20, ()).item()

    c = torch.ones(1, dtype=torch.float64)
    assert len({gt.apply(function, c).item() for _ in range(4)}) > 1


def test_a_module_without_parameters_runs_again_only_when_it_changes(monkeypatch):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.gain = nn.LeakyReLU(0.25), 2.0

        def forward(self, x):
            return self.inner(x) * self.gain

    runs, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *arguments: runs.append(0) or run(*arguments))
    module, c = Gated(), torch.linspace(-2, 2, 8, dtype=torch.float64)
    changes = [
        lambda: None,
        lambda: setattr(module, "gain", 3.0),
        lambda: setattr(module.inner, "negative_slope", 0.5),
        lambda: setattr(module, "inner", nn.Tanh()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        torch.testing.assert_close([gt.apply(module, c), gt.apply(module, c)], [module(c)] * 2)
        assert len(runs) == count
    module.inner.register_forward_hook(lambda _, __, y: -y)
    torch.testing.assert_close(gt.apply(module, c), module(c))


def test_a_sequence_of_modules_is_seen_to_change():
    module, c = nn.Sequential(nn.ELU(1.0)), torch.linspace(-2, 2, 8, dtype=torch.float64)
    for alpha in (1.0, 2.0):
        module[0].alpha = alpha
        torch.testing.assert_close(gt.apply(module, c), module(c))


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_differ_in_a_number_are_recomputed_as_they_first_ran(reentrant):
    def block(p, temperature, x):
        return F.dropout(gt.apply(lambda x: F.dropout((x / temperature).softmax(-1), p) * x.softmax(-1), x), 0.5)

    def step(call):
        torch.manual_seed(0)
        y = x = torch.randn(4, 8, dtype=torch.float64, requires_grad=True)
        for numbers in ((0.0, 1.0), (0.1, 1.0), (0.1, 2.0)):
            y = y + call(block, *numbers, y)
        y.square().sum().backward()
        return y, x.grad

    checkpointed = step(lambda *call: torch.utils.checkpoint.checkpoint(*call, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, step(lambda block, *arguments: block(*arguments)), rtol=0, atol=0)
