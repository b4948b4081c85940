"""Every kind and type of input and output."""

import math

import pytest
import torch
from activations import ACTIVATIONS, STATISTICS, SWIGLU
from oracle import DTYPES, Formula, assert_same_bits
from problems import Apply, Linear, transposed

import grouptile as gt

ELU = ACTIVATIONS["elu"]
EVERY_AXIS = Formula(
    gt.Epilogue("""
    epilogue every_axis(
        acc[row, 2*col], a, b[row], c[group], d[col], e[2*col], f[group, col], g[group, 2*col], i[row, col],
        j[row, 2*col],
    ) {
        out h[row, 2*col] = acc * (a + b + c + d + e + f + g + i + j)
    }"""),
    lambda acc, **inputs: acc * sum(inputs.values()),
)
EVERY_TYPE = Formula(
    gt.Epilogue("""
    epilogue every_type(acc[row, col]) {
        out same[row, col]         = acc + 1
        out single[row, col]: f32  = same / 2
        out half[row, col]: f16    = single - 3
        out both[row, 2*col]: bf16 = (half, -acc)
        out total[row]: bf16       = sum(acc)
        out peak[group]: f16       = amax(acc)
    }"""),
    lambda x: (x + 1, (x + 1) / 2, (x + 1) / 2 - 3, torch.stack([(x + 1) / 2 - 3, -x]), x, x),
    exact=True,
)
INTEGERS = {
    torch.bool: (0, 1),
    torch.uint8: (0, 255),
    torch.int8: (-128, 127),
    torch.int16: (-1000, 1000),
    torch.int32: (-1000, 1000),
    torch.int64: (-1000, 1000),
}

each_kind = pytest.mark.parametrize("kind", [Linear, Apply])


@pytest.mark.parametrize("dtype", DTYPES)
def test_float_inputs_along_every_axis(dtype, device):
    problem = Linear(EVERY_AXIS, device)
    problem.tensors |= {name: problem.tensors[name].to(DTYPES[dtype]) for name in problem.bound}
    problem.check()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_inputs_along_every_axis(dtype, device):
    problem, (low, high) = Linear(EVERY_AXIS, device), INTEGERS[dtype]
    for name in problem.bound:
        values = torch.randint(low, high + 1, problem.tensors[name].shape, generator=problem.random)
        problem.tensors[name] = values.to(device, dtype)
    problem.check()


@each_kind
def test_strided_and_expanded_inputs(kind, device):
    problem = kind(EVERY_AXIS, device)
    tensors = problem.tensors
    tensors |= {name: torch.stack([tensors[name] * math.nan, tensors[name]], -1)[..., 1] for name in "bdej"}
    tensors |= {name: transposed(tensors[name]) for name in "gi"}
    tensors |= {name: tensors[name][:1].expand_as(tensors[name]) for name in "cf"}
    problem.check()


@pytest.mark.parametrize("without", [("bias",), ("prob",), ("bias", "prob")], ids="_".join)
def test_optional_inputs_left_out(without, device):
    Linear(SWIGLU, device, without=without).check()


def test_an_epilogue_whose_inputs_are_all_optional_needs_no_binding(device):
    problem = Linear(SWIGLU, device, without=("bias", "prob"))
    h = gt.grouped_linear(problem.tensors["x"], problem.tensors["w"], problem.offs, gt.swiglu)
    assert_same_bits({"h": h}, problem.run(wanted=()))


def test_a_zero_left_out_takes_infinite_terms_with_it(device):
    epilogue = gt.Epilogue("epilogue f(acc[row, col], s = 0) { out h[row, col] = acc + s * exp(acc) }")
    c = torch.full([2, 8], 100.0, device=device)
    assert (gt.apply(epilogue, c) == 100).all()
    assert gt.apply(epilogue(s=0.0), c).isnan().all()


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_one_element_tensor_stands_for_a_number(shape, device):
    problem = Linear(ELU, device)
    problem.tensors["alpha"] = 1.5
    with_number = problem.run()
    problem.tensors["alpha"] = torch.full(shape, 1.5, device=device)
    with_tensor = problem.run()
    assert_same_bits(with_number, with_tensor)
    assert with_tensor["alpha.grad"].shape == shape


@pytest.mark.parametrize("form", ["number", "tensor"])
def test_a_new_value_compiles_nothing(form, device):
    problem, keys = Linear(ELU, device), set()
    for alpha in [0.5, 0.0, 1.0, -3.0]:
        problem.tensors["alpha"] = alpha if form == "number" else torch.tensor(alpha, device=device)
        with gt.record() as launches:
            problem.check()
        keys.add(tuple(launch.key for launch in launches))
    assert len(keys) == 1


@pytest.mark.parametrize("number", [2, True], ids=repr)
def test_python_integers_are_numbers(number, device):
    problem = Linear(ELU, device)
    problem.tensors["alpha"] = number
    problem.check()


@each_kind
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_outputs_of_every_type_are_read_before_rounding(kind, dtype, device):
    kind(EVERY_TYPE, device, dtype=DTYPES[dtype]).check()


def test_several_outputs_come_as_a_named_tuple(device):
    problem = Linear(STATISTICS, device)
    x, w = problem.tensors["x"].requires_grad_(), problem.tensors["w"]
    result = gt.grouped_linear(x, w, problem.offs, STATISTICS.epilogue)
    assert result._fields == ("h", "peak", "norm")
    assert [output.requires_grad for output in result] == [True, False, True]


@pytest.mark.parametrize("output", ["h", "norm"])
def test_a_loss_that_reads_one_output_of_several(output, device):
    problem = Linear(STATISTICS, device)
    problem.seeds = {output: problem.seeds[output]}
    problem.check()


@each_kind
def test_the_product_may_go_unused(kind, device):
    epilogue = gt.Epilogue("epilogue fill(acc[row, col], a[row], b[col]) { out h[row, col] = a * b }")
    kind(Formula(epilogue, lambda _, a, b: a * b, exact=True), device).check()


def test_apply_without_offsets_is_one_group(device):
    problem = Apply(SWIGLU, device, [70], tail=0, without=("bias",))
    h = gt.apply(problem.bind(problem.tensors), problem.tensors["acc"])
    assert_same_bits({"h": h}, problem.check(wanted=()))


BY_ROW = gt.Epilogue(
    "epilogue by_row(c[row, col], p[row]) { out y[row, col] = c * p; out s[row] = sum(y); out t = sum(y) }"
)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 5), (2, 0, 3, 5)], ids=str)
def test_apply_takes_any_number_of_dimensions(shape, compiled):
    c, p = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, shape[:-1]))

    def run(c, p):
        return tuple(gt.apply(BY_ROW(p=p), c))

    torch._dynamo.reset()
    got = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(c, p)
    y = c * p[..., None] if shape else c * p
    torch.testing.assert_close(got, (y, y.sum(-1), y.sum()))
    torch.testing.assert_close(torch.autograd.grad(got[1].sum(), (c, p)), torch.autograd.grad(y.sum(), (c, p)))


def test_apply_names_an_input_with_other_rows():
    with pytest.raises(ValueError, match=r"`p` has shape \[6\]; expected \[2, 3\]"):
        gt.apply(BY_ROW(p=torch.ones(6)), torch.ones(2, 3, 5))
