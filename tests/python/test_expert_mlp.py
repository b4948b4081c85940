"""A training step of `expert_mlp`: its results, what it saves and what it launches."""

import gc
import itertools
from collections import Counter

import pytest
import torch
from activations import ACTIVATIONS, SRELU, SWIGLU
from oracle import DTYPES, assert_same_bits
from problems import Mlp

import grouptile as gt

EXTRAS = [extras for count in range(4) for extras in itertools.combinations(["prob", "bias1", "bias2"], count)]

# The benchmark's groups, rows and columns.
WORKLOADS = {
    "mixtral": (SWIGLU, 8, 16384, 14336),
    "deepseek-v3": (SWIGLU, 32, 32768, 2048),
    "gpt-oss": (SWIGLU, 32, 32768, 2880),
    "olmoe": (SWIGLU, 64, 65536, 1024),
    "qwen3-30b": (SWIGLU, 128, 65536, 768),
    "qwen3-skewed": (SWIGLU, 128, 32768, 768),
    "nemotron-nano": (SRELU, 128, 49152, 1856),
}


def launched(problem, wanted=None):
    with gt.record() as launches:
        problem.run(wanted)
    return launches


def kinds(launches):
    return Counter(launch.kind for launch in launches)


@pytest.mark.parametrize("extras", EXTRAS, ids=lambda extras: "_".join(extras) or "none")
def test_every_choice_of_prob_and_biases(extras, device):
    Mlp(SWIGLU, device, extras=extras).check()


@pytest.mark.parametrize("name", ["srelu", "clamped_swiglu", "xielu", "dyt", "scaled_residual", "statistics"])
def test_other_activations(name, device):
    Mlp(ACTIVATIONS[name], device).check()


def test_prob_and_biases_of_the_operands_type(device):
    problem = Mlp(SRELU, device)
    problem.tensors = {name: tensor.bfloat16() for name, tensor in problem.tensors.items()}
    problem.check()


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_wide_operands_on_the_cpu(dtype):
    Mlp(SWIGLU, "cpu", dtype=DTYPES[dtype]).check()


def test_a_second_backward_gives_the_same(device):
    problem = Mlp(SWIGLU, device)
    outputs, leaves = problem.forward()
    first = torch.autograd.grad(outputs["y"], list(leaves.values()), problem.seeds["y"], retain_graph=True)
    second = problem.backward(outputs, leaves)
    assert_same_bits(second, dict(zip(second, first, strict=True)))


def test_it_saves_the_first_product_and_nothing_else_of_its_own(device):
    problem, saved = Mlp(SWIGLU, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        problem.forward()
    given = {tensor.data_ptr() for tensor in [*problem.tensors.values(), problem.offs]}
    own = [(tensor.shape, tensor.dtype) for tensor in saved if tensor.data_ptr() not in given]
    assert own == [((problem.rows, problem.n), torch.bfloat16)]


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_the_forward_holds_no_other_memory(training):
    problem = Mlp(SWIGLU, "cuda", [256, 256], tail=0)
    # No backward: autograd's thread may free its last tensors after the call has returned.
    problem.forward(None if training else ())
    while gc.collect():
        pass
    before = torch.cuda.memory_allocated()
    outputs, _ = problem.forward(None if training else ())
    held = torch.cuda.memory_allocated() - before - outputs["y"].nbytes
    assert 0 <= held - training * problem.rows * problem.n * 2 <= 4096


@pytest.mark.gpu
def test_a_step_is_six_gemms():
    launches = launched(Mlp(SWIGLU, "cuda", extras=()))
    assert kinds(launches) == {"rows": 4, "wgrad": 2}
    assert {launch.reduce for launch in launches} == {None}
    assert launches[0].name.startswith("grouptile_swiglu")


@pytest.mark.gpu
@pytest.mark.parametrize(("extras", "passes"), [(("prob", "bias1"), 0), (("prob", "bias1", "bias2"), 1)], ids=str)
def test_sums_add_only_small_kernels(extras, passes):
    counts = kinds(launched(Mlp(SWIGLU, "cuda", extras=extras)))
    assert counts.pop("sum_slots") > 0
    assert counts == Counter(rows=4, wgrad=2, apply=passes, combine=passes)  # that adds the two shares of `dprob`


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ([], {"rows": 2}),
        (["x"], {"rows": 4}),
        (["w1"], {"rows": 3, "wgrad": 1}),
        (["w1", "w2"], {"rows": 3, "wgrad": 2}),
        (["bias1"], {"rows": 3, "sum_slots": 1}),
        (["bias2"], {"rows": 2, "apply": 1, "sum_slots": 1}),
    ],
    ids=str,
)
def test_only_the_gradients_asked_for_are_computed(wanted, expected):
    assert kinds(launched(Mlp(SWIGLU, "cuda"), wanted)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_workspace_is_at_most_15_percent_of_dc(workload):
    formula, groups, rows, cols = WORKLOADS[workload]
    problem = Mlp(formula, "cuda", [rows // groups] * groups, k=8, cols=cols, tail=0, extras=("prob", "bias1"))
    workspace = sum(launch.workspace for launch in launched(problem) if launch.kind == "rows")
    torch.cuda.empty_cache()
    assert 0 < workspace <= 0.15 * rows * problem.n * 2
