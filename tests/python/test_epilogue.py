"""The `Epilogue` object: loading, printing, deriving and pickling."""

import copy
import dataclasses
import pickle

import pytest
import torch
from activations import ACTIVATIONS, SWIGLU, TWO_EPILOGUES, example
from oracle import as_tuple, assert_all_near, assert_same_bits
from problems import Apply, Linear, Mlp

import grouptile as gt


def test_names():
    assert example("starrelu").inputs == ("acc", "scale", "shift")
    assert example("statistics").outputs == ("h", "peak", "norm")


def test_a_name_picks_one_epilogue_of_several():
    text = TWO_EPILOGUES.read_text()
    assert gt.Epilogue(text, name="polynorm_moments").outputs == ("x", "m1", "m2", "m3")
    assert gt.Epilogue.load(str(TWO_EPILOGUES), name="polynorm").outputs == ("h",)


def test_the_backward_takes_a_gradient_for_each_output_that_has_one():
    backward = example("statistics").grad()
    assert backward.inputs == ("dh", "acc", "dnorm")
    assert backward.outputs == ("dacc",)


def test_the_backward_of_swiglu_has_one_sigmoid():
    assert str(gt.swiglu.grad()).count("sigmoid(") == 1


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_printed_backward_parses_and_runs(name):
    problem = Apply(ACTIVATIONS[name], "cpu", [5, 0, 40], cols=24)
    forward = problem.formula.epilogue
    backward = gt.Epilogue(str(forward.grad()))
    known = dict(zip(forward.inputs, problem.tensors.values(), strict=True))
    known |= {f"d{output}": seed for output, seed in problem.seeds.items()}
    first, *others = backward.inputs
    gradients = gt.apply(backward(**{other: known[other] for other in others}), known[first], problem.offs)
    names = [f"{tensor}.grad" for tensor in problem.tensors]
    assert_all_near(dict(zip(names, as_tuple(gradients), strict=True)), problem.expected())


@pytest.mark.parametrize("clone", [lambda it: pickle.loads(pickle.dumps(it)), copy.deepcopy], ids=["pickle", "copy"])
@pytest.mark.parametrize(
    "epilogue",
    [gt.swiglu, example("swiglu"), gt.Epilogue.load(TWO_EPILOGUES, "polynorm"), gt.srelu.grad()],
    ids=["built_in", "with_schedule", "one_of_several", "derived"],
)
def test_an_epilogue_pickles(epilogue, clone):
    twin = clone(epilogue)
    assert str(twin) == str(epilogue)
    formulas = [dataclasses.replace(ACTIVATIONS["polynorm_of_moments"], epilogue=each) for each in (twin, epilogue)]
    assert_same_bits(*(Apply(formula, "cpu", [5, 9], cols=8).run(wanted=()) for formula in formulas))


def test_binding_leaves_the_epilogue_as_it_was():
    c = torch.ones(2, 8)
    doubled = gt.relu(prob=torch.full([2], 2.0))
    assert (gt.apply(doubled, c) == 2).all()
    assert (gt.apply(gt.relu, c) == 1).all()


def keys(problem, **options):
    with gt.record() as launches:
        problem.run(**options)
    return [launch.key for launch in launches]


def keys_of_a_gemm(epilogue):
    return keys(Linear(dataclasses.replace(SWIGLU, epilogue=epilogue), "cuda"), wanted=())


@pytest.mark.gpu
def test_a_pickle_keeps_the_schedule():
    scheduled = gt.Epilogue(f"{gt.swiglu}\nschedule swiglu {{ tile 64 x 128 }}")
    assert keys_of_a_gemm(pickle.loads(pickle.dumps(scheduled))) == keys_of_a_gemm(scheduled)
    assert keys_of_a_gemm(scheduled) != keys_of_a_gemm(gt.swiglu)


@pytest.mark.gpu
def test_comments_and_spacing_do_not_change_the_kernel():
    reformatted = gt.Epilogue("# A comment.\n\n" + str(gt.swiglu).replace(" * ", "  *  "))
    assert keys_of_a_gemm(reformatted) == keys_of_a_gemm(gt.swiglu)


@pytest.mark.gpu
def test_a_block_for_one_kernel_changes_that_kernel_alone():
    problem = Mlp(SWIGLU, "cuda", extras=())
    scheduled = keys(problem, schedule="schedule swiglu.fc2 { tile 64 x 128 }")
    assert [a != b for a, b in zip(scheduled, keys(problem), strict=True)] == [False, True, False, False, False, False]


def test_outputs_that_python_cannot_name_get_an_underscore():
    act = gt.Epilogue("epilogue f(a[row, col]) { out lambda[row, col] = a; out _z[] = sum(a); out z_[] = amax(a) }")
    assert gt.apply(act, torch.ones(1, 1))._fields == ("lambda_", "z__", "z_")
