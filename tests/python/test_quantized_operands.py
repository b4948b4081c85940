"""`gt.Quantized` as an operand and as an output, and the gradients that go straight through it."""

import pytest
import torch
from activations import EXAMPLES
from oracle import wide
from test_precision import mlp, modelled

import grouptile as gt
from layers import assert_identical

pytestmark = pytest.mark.usefixtures("one_thread")
FORMATS_OF_OUTPUTS = ["fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4"]


def swiglu(mark, more=""):
    return gt.Epilogue(f"""epilogue f(acc[row, 2*col]{", s" if "(s)" in mark else ""}) {{
        let gate, up = acc
        out h[row, col]{mark and ": "}{mark} = silu(gate) * up
        {more}
    }}""")


def leaves_of(problem):
    return [problem.tensors[name].requires_grad_() for name in ("x", "w1", "w2")]


def assert_same_parts(got, expected):
    assert (got.format, got.shape) == (expected.format, expected.shape)
    assert_identical(*([part.cpu().reshape(-1).view(torch.uint8) for part in each.parts] for each in (got, expected)))


def assert_close(got, expected):
    """Within two roundings to bf16 of the largest element."""
    for ours, theirs in zip(got, expected, strict=True):
        assert (wide(ours) - wide(theirs)).abs().max() < 2**-7 * wide(theirs).abs().max()


def per_group(problem, x, w):
    return torch.cat([wide(x)[span] @ matrix.T for span, matrix in zip(problem.frame.spans, wide(w))])


@pytest.mark.parametrize("format", FORMATS_OF_OUTPUTS)
def test_an_output_with_a_format_is_the_quantised_float32_output(format):
    problem, scale = mlp("cpu"), 0.01 if format in ("fp8_tensor", "nvfp4") else None
    x, w1, _ = leaves_of(problem)
    act = swiglu(f"{format}(s)")(s=scale) if scale else swiglu(format)
    product = gt.grouped_linear(x, w1, problem.offs)
    for call in (lambda act: gt.grouped_linear(x, w1, problem.offs, act), lambda act: gt.apply(act, product)):
        expected = gt.quantize(call(swiglu("f32")), format, tensor_scale=scale)
        assert_same_parts(call(act), expected)
        assert call(act).requires_grad and not expected.requires_grad
        with torch.no_grad():
            assert_same_parts(call(act), expected)
            assert not call(act).requires_grad


def test_the_example_writes_what_a_step_in_block_fp8_does():
    problem = mlp("cpu")
    (x, w1, _), prob = leaves_of(problem), problem.tensors["prob"]
    act = gt.Epilogue.load(EXAMPLES / "swiglu_fp8.gt")
    got = gt.grouped_linear(x, w1, problem.offs, act(prob=prob), precision="fp8_block")
    assert_same_parts(got, gt.Step(problem.offs, gt.swiglu(prob=prob), precision="fp8_block").fc1(x, w1)[0])


def test_the_gradient_goes_straight_through_to_the_next_gemm(device):
    problem = mlp(device)
    (x, w1, w2), offs, dy = leaves_of(problem), problem.offs, problem.seeds["y"]
    hq = gt.grouped_linear(x, w1, offs, swiglu("mxfp8"))
    y = gt.grouped_linear(hq, w2, offs)
    got = torch.autograd.grad(y, [x, w1, w2], dy)

    h, plain = gt.dequantize(hq.detach(), torch.bfloat16), gt.grouped_linear(x, w1, offs, swiglu(""))
    assert_close([y], [per_group(problem, h, w2)])
    through = torch.autograd.grad(plain, [x, w1], gt.grouped_linear(dy, w2.detach().mT, offs))
    assert_identical(got, (*through, gt.grouped_wgrad(dy, h, offs)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_with_a_quantised_x_the_result_is_bf16_and_gradients_have_their_own_types(dtype):
    problem = mlp("cpu", dtype=dtype)
    x, w1, w2 = leaves = leaves_of(problem)
    y = gt.grouped_linear(gt.grouped_linear(x, w1, problem.offs, swiglu("mxfp4")), w2, problem.offs)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(leaf.grad.dtype == dtype and leaf.grad.any() for leaf in leaves)


def test_dequantize_and_to_pass_the_gradient_on_and_detach_does_not(device):
    c = mlp(device).tensors["x"].requires_grad_()
    hq, plain = gt.apply(swiglu("mxfp8"), c), gt.apply(swiglu(""), c)
    seed = plain.detach().cos()
    got = torch.autograd.grad(gt.dequantize(hq.to("cpu")), c, seed.float().cpu())
    assert_identical(got, torch.autograd.grad(plain, c, seed))
    assert not gt.dequantize(hq.detach().to("cpu")).requires_grad


def test_a_format_on_the_first_output_wins_and_further_outputs_may_have_one():
    problem = mlp("cpu")
    (x, w1, w2), offs = leaves_of(problem), problem.offs
    act = swiglu("mxfp4", "out total = sum(h); out up8[row, col]: fp8_row = up")
    got = gt.expert_mlp(x, w1, w2, offs, act, precision="mxfp8")
    first = gt.grouped_linear(x, w1, offs, act, precision="mxfp8")
    assert_identical(got.y, gt.grouped_linear(first.h, w2, offs, precision="mxfp8"))
    assert_same_parts(got.up8, first.up8)
    assert_identical(*(torch.autograd.grad(gt.dequantize(each.up8).sum(), [x, w1]) for each in (got, first)))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_frozen_weights_need_no_precision(format, device):
    """This is how gpt-oss runs. The backward reads the same codes, so its blocks run along `n`."""
    problem = mlp(device)
    frozen = {name: gt.quantize(problem.tensors[name].cpu(), format) for name in ("w1", "w2")}
    problem.tensors |= {name: gt.dequantize(w) for name, w in frozen.items()}
    expected = modelled(problem, None)
    problem.tensors |= {name: w.to(device) for name, w in frozen.items()}
    got = problem.run()
    assert set(got) == {"y", "x.grad", "prob.grad", "bias1.grad", "bias2.grad"}
    assert_close(got.values(), map(expected.get, got))


def test_frozen_fp8_weights_give_the_bits_of_live_ones(device):
    problem = mlp(device, "fp8_block")
    expected = problem.run()
    problem.tensors["w1"] = gt.quantize(problem.tensors["w1"].cpu(), "fp8_128x128").to(device)
    got = problem.run()
    assert "w2.grad" in got and "w1.grad" not in got
    assert_identical(got, {name: expected[name] for name in got})


def test_fp8_operands_get_an_fp8_gradient_without_a_precision():
    problem = mlp("cpu")
    (x, w1, w2), offs = leaves_of(problem), problem.offs
    hq, w2 = gt.grouped_linear(x, w1, offs, swiglu("fp8_1x128")), gt.quantize(w2, "fp8_128x128")
    results = (gt.grouped_linear(hq, w2, offs, precision=precision) for precision in (None, "fp8_block"))
    assert_identical(*(torch.autograd.grad(y, x, problem.seeds["y"], retain_graph=True) for y in results))


def test_moe_takes_frozen_weights_and_notices_a_write_before_the_backward(device):
    problem = mlp(device)
    frozen = {name: gt.quantize(problem.tensors[name].cpu(), "mxfp4").to(device) for name in ("w1", "w2")}
    x, w1, w2, prob, bias1, bias2 = (problem.tensors | frozen).values()
    ids = problem.frame.group[:, None].to(device)
    y = gt.moe(x.requires_grad_(), w1, w2, ids, prob[:, None], gt.swiglu, bias1=bias1, bias2=bias2)
    assert_identical(y, problem.call(problem.tensors | frozen))
    w2.values.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("format", FORMATS_OF_OUTPUTS)
def test_meta_tensors_give_the_same_layouts(format):
    def layouts(device):
        x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in ([5, 8], [2, 300, 8]))
        offs, act = (
            gt.offsets([2, 3], device),
            swiglu(f"{format}(s)")(s=1) if format in ("fp8_tensor", "nvfp4") else swiglu(format),
        )
        hq = gt.grouped_linear(x, w, offs, act)
        frozen = gt.quantize(torch.ones(2, 8, 150), "fp8_128x128" if format.startswith("fp8") else "mxfp4").to(device)
        y = gt.grouped_linear(hq, frozen, offs)
        return [(each.shape, each.dtype) for each in (*hq.parts, y, *torch.autograd.grad(y.sum(), [x, w]))]

    assert layouts("meta") == layouts("cpu")


def test_a_compiled_function_breaks_its_graph_around_them():
    def model(x, w1, w2):
        hq = gt.grouped_linear(x * 2, w1, problem.offs, act)
        return gt.grouped_linear(hq, w2, problem.offs) + gt.expert_mlp(x, frozen, w2, problem.offs, gt.swiglu)

    problem, act = mlp("cpu"), swiglu("mxfp8")
    leaves, frozen = leaves_of(problem), gt.quantize(problem.tensors["w1"], "mxfp4")
    results = [each(*leaves) for each in (torch.compile(model, backend="aot_eager"), model)]
    assert_identical(*([y, *torch.autograd.grad(y.sum(), leaves[1:])] for y in results))
