"""The value and every gradient of each activation, against its formula in float64."""

import itertools
import math

import pytest
import torch
from activations import ACTIVATIONS, EXAMPLES, SRELU, SWIGLU, example
from oracle import DTYPES, ROUNDINGS, Formula, Near, assert_all_near, assert_near, unit, wide
from problems import Apply, Linear
from whole_rows import BY_ROW

import grouptile as gt

# Zero, every kink, limit and window edge that an activation has, and arguments at which exp overflows.
EDGES = [-100, -20, -7.5, -7, -2, -1, -0.0, 0, 2**-20, 0.5, 1, 1.5, 2, 7, 7.5, 20, 21, 100]

each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def at(name, device, points, without=("bias",)):
    """A float32 problem whose product holds each of the points, single values or pairs, in a row of its own."""
    problem = Apply(ACTIVATIONS[name], device, [len(points)], cols=8, tail=0, dtype=torch.float32, without=without)
    problem.tensors["acc"] = torch.tensor(points, device=device).repeat_interleave(8, dim=1)
    return problem


def halves(name):
    return 2 if "2*col" in str(ACTIVATIONS[name].epilogue) else 1


def test_every_example_has_a_formula():
    assert {path.stem for path in EXAMPLES.glob("*.gt")} - {*ACTIVATIONS, *BY_ROW} == {"dsrelu", "swiglu_fp8"}


@each_activation
def test_fused_into_a_gemm(name, device):
    Linear(ACTIVATIONS[name], device).check()


@each_activation
@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_other_operand_types_on_the_cpu(name, dtype):
    Linear(ACTIVATIONS[name], "cpu", [5, 0, 40], cols=24, dtype=DTYPES[dtype]).check()


@each_activation
def test_at_kinks_ties_and_large_arguments(name, device):
    at(name, device, list(itertools.product(EDGES, repeat=halves(name)))).check()


@each_activation
def test_at_infinities_and_nan(name, device):
    # One call a point, so that no point's NaN covers another's share of a sum.
    for point in itertools.product([math.inf, -math.inf, math.nan, -1.0, 0.0, 0.5], repeat=halves(name)):
        problem = at(name, device, [point])
        got, expected = problem.run(), problem.expected()
        for key in got:
            # Autograd's inf - inf between two paths is an infinity once their common factor is taken out.
            if key.endswith(".grad") and not any(map(math.isnan, point)):
                got[key] = got[key].cpu().masked_fill(got[key].cpu().isinf() & expected[key].value.isnan(), math.nan)
            assert_near(got[key], expected[key], f"at {point}, {key}")


def test_clamped_swiglu_defaults_to_the_constants_of_gpt_oss(device):
    points = list(itertools.product(EDGES, repeat=2))
    at("clamped_swiglu", device, points, without=("bias", "prob", "alpha", "limit")).check()


def test_the_swiglu_example_with_its_schedule(device):
    Linear(Formula(example("swiglu"), SWIGLU.function), device).check(wanted=())


def test_the_handwritten_backward_of_srelu(device):
    forward = Apply(SRELU, device)
    forward.tensors["bias"].zero_()
    dsrelu = example("dsrelu")(c=forward.tensors["acc"], prob=forward.tensors["prob"])
    dc, dprob, dbias = gt.apply(dsrelu, forward.seeds["h"], forward.offs)
    assert_all_near({"acc.grad": dc, "prob.grad": dprob, "bias.grad": dbias}, forward.expected())


def test_two_epilogues_can_be_chained(device):
    problem = Apply(ACTIVATIONS["polynorm_of_moments"], device, cols=64, tail=0, dtype=torch.float32)
    names, dh = ["acc", "a1", "a2", "a3", "b"], problem.seeds["h"]

    def chained(acc, **weights):
        x, m1, m2, m3 = gt.apply(ACTIVATIONS["polynorm_moments"].epilogue, acc, problem.offs)
        return gt.apply(problem.formula.epilogue(m1=m1, m2=m2, m3=m3, **weights), x, problem.offs)

    def direct(acc, a1, a2, a3, b):
        normed = [acc**i / (acc.pow(2 * i).mean(1, keepdim=True) + 1e-6).sqrt() for i in (1, 2, 3)]
        return a1 * normed[0] + a2 * normed[1] + a3 * normed[2] + b

    def step(function, convert):
        leaves = {name: convert(problem.tensors[name]).requires_grad_() for name in names}
        h = function(**leaves)
        gradients = torch.autograd.grad(h, list(leaves.values()), convert(dh))
        return {"h": h.detach()} | dict(zip(names, gradients, strict=True))

    # No normalised power passes sqrt(cols) = 8. A weight's gradient sums such terms times dh.
    expected = {
        name: Near(value, ROUNDINGS * unit(torch.float32) * (value.abs() + (8 if value.ndim else wide(dh).abs().sum())))
        for name, value in step(direct, wide).items()
    }
    assert_all_near(step(chained, torch.detach), expected)
