"""Traced row statistics and random numbers."""

import copy

import pytest
import torch
from test_trace_calls import epilogue_of, plain
from torch import nn
from torch.nn import functional as F
from traced import COLS, body, check, check_both_ways, on, product

import grouptile as gt
from layers import FFN, HIDDEN, assert_identical, assert_near, batch, experts, step, with_gradients


class PolyNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(1))

    def norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def forward(self, gate, up):
        terms = [self.weight[power - 1] * self.norm(gate**power) for power in (1, 2, 3)]
        return (sum(terms) + self.bias) * up


def test_the_text():
    assert body(nn.Softmax(-1)) == [
        "let t = exp(input - detach(row_max(input)))",
        "out h[row, col] = t / row_sum(t)",
    ]
    assert body(nn.LayerNorm(COLS)) == [
        "let t = input - row_mean(input)",
        "out h[row, col] = t * rsqrt(row_mean(t ** 2) + 1e-05) * weight + bias",
    ]
    assert body(lambda x: F.dropout(x, 0.25)) == ["out h[row, col] = where(uniform() < 0.25, 0, x / (1 - 0.25))"]


def test_each_draw_has_one_place_in_the_text():
    def function(x):
        noise = torch.rand_like(x)
        return noise * noise + torch.rand_like(x) - torch.rand_like(x)

    assert body(function) == ["let noise = uniform()", "out h[row, col] = noise * noise + uniform() - uniform()"]


MODULES = [
    *(nn.Softmax(-1), nn.Softmin(1), nn.LogSoftmax(-1), nn.RMSNorm(COLS, 1e-6)),
    *(nn.LayerNorm(COLS), nn.LayerNorm(COLS, bias=False), nn.LayerNorm(COLS, elementwise_affine=False)),
]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_modules_of_torch_nn(module, device):
    check_both_ways(on(device, copy.deepcopy(module)), device)


def quantised(x):
    scale = x.detach().abs().amax(-1, keepdim=True) / 7
    return x + ((x / scale + 0.1).round() * scale - x).detach()


FUNCTIONS = {
    "normalize": F.normalize,
    "other norms": lambda x: sum(F.normalize(x, p, -1) for p in (1, 3, torch.inf)) * x.norm(dim=-1, keepdim=True),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-3),
    "layer_norm": lambda x: F.layer_norm(x.relu(), (x.size(-1),)),
    "moments": lambda x: x * x.var(-1, keepdim=True) / x.std(1, correction=0)[:, None] + x.sum(-1).unsqueeze(1),
    "extremes": lambda x: x * x.round().add(x - x.detach()).amax(-1, True) - x.amin(dim=[1], keepdim=True),
    "logsumexp": lambda x: x * x.logsumexp(-1, keepdim=True),
    "per-token rounding": quantised,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, device):
    check_both_ways(FUNCTIONS[name], device)
    check(FUNCTIONS[name], device, width=40)


def test_the_default_eps_is_that_of_the_arithmetic(device):
    check(on(device, nn.RMSNorm(COLS)), device)


def test_a_row_of_zeros_has_pytorchs_gradient():
    c = torch.zeros(2, COLS, dtype=torch.float64, requires_grad=True)
    for function in (F.normalize, lambda x: x + x.std(-1, keepdim=True)):
        assert_near(with_gradients(gt.apply(function, c), [c]), with_gradients(function(c), [c]))


def test_polynorm_in_a_layer(device):
    check_both_ways(on(device, PolyNorm()), device, halves=True)
    layer, arguments = experts(device, on(device, PolyNorm())), batch(device)
    expected = step(layer, *arguments, call=plain(layer, layer.act_fn))
    assert_near(step(layer, *arguments), expected)
    torch._dynamo.reset()
    assert_near(step(layer, *arguments, call=torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_follows_its_module(inplace, device):
    module, c = nn.Dropout(inplace=inplace), product(device, rows=256).detach().abs().add(1).requires_grad_()
    seen = set()
    for p in (0.5, 0.25, 0.75, 0.125):
        module.p = p
        y = gt.apply(module, c, seed=3)
        kept = y != 0
        assert abs(kept.double().mean() - (1 - p)) < 0.03
        assert_near(with_gradients(y, [c]), with_gradients((c.double() * kept / (1 - p)).to(c.dtype), [c]))
        seen.add(epilogue_of(module))
    assert len(seen) <= 2
    assert_identical(gt.apply(module.eval(), c), c)
    assert not gt.apply(nn.Dropout(1.0), c).any()


def test_other_random_modules_have_pytorchs_moments():
    c = -torch.ones(512, COLS, dtype=torch.float64)
    for function in (nn.RReLU(), nn.AlphaDropout(0.25), lambda x: torch.bernoulli(x.sigmoid())):
        torch.manual_seed(0)
        ours, theirs = gt.apply(function, c, seed=1), function(c)
        torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(theirs), rtol=0.05, atol=0)


def test_a_compiled_layer_with_dropout_follows_eval(device):
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.dropout = nn.RMSNorm(FFN), nn.Dropout(0.5)

        def forward(self, gate, up):
            return self.dropout(self.norm(F.silu(gate) * up))

    layer, arguments = experts(device, on(device, Dropped())), batch(device)
    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(*arguments), compiled(*arguments))
    layer.eval()
    assert_near(step(layer, *arguments, call=compiled), step(layer, *arguments, call=plain(layer, layer.act_fn)))


@pytest.mark.parametrize("function", [*MODULES, *FUNCTIONS.values(), nn.RReLU(), lambda x: x * torch.rand_like(x)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiler_records_what_eager_mode_does(function, dynamic):
    def call(c):
        return gt.apply(function, c, seed=5)

    torch._dynamo.reset()
    compiled, c = torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager"), product("cpu")
    assert_near(with_gradients(compiled(c), [c]), with_gradients(call(c), [c]))


def test_post_may_be_a_module(device):
    layer, (tokens, ids, weights) = experts(device), batch(device)
    norm = on(device, nn.RMSNorm(HIDDEN, 1e-6))
    text = """
    epilogue norm(y[row, col], weight[col]) {
        out h[row, col] = y * rsqrt(row_mean(y ** 2) + 1e-6) * weight
    }"""
    ours, theirs = (
        with_gradients(gt.moe(tokens, layer.w1, layer.w2, ids, weights, gt.swiglu, post=post), [tokens, norm.weight])
        for post in (norm, gt.Epilogue(text)(weight=norm.weight))
    )
    assert_identical(ours, theirs)
