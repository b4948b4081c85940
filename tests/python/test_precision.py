"""`precision=`, against a PyTorch model that quantises each GEMM's operands and multiplies them in float64."""

import pickle
import re

import pytest
import recipes
import torch
from activations import SWIGLU
from oracle import assert_same_bits, wide
from problems import Mlp
from torch.nn.functional import silu

import grouptile as gt
from layers import assert_identical, batch, experts, step

# Of activations, and of weights.
FORMATS = {"fp8_block": ("fp8_1x128", "fp8_128x128")} | {name: (name, name) for name in ("mxfp8", "mxfp4", "nvfp4")}
pytestmark = pytest.mark.usefixtures("one_thread")
every_precision = pytest.mark.parametrize("precision", FORMATS)


def mlp(device, precision=None, **options):
    """Groups, `k` and the columns all end inside a block. One set of types keeps the kernels few."""
    return Mlp(SWIGLU, device, [150, 0, 33, 1, 70], k=168, cols=136, tail=0, grid=False, precision=precision, **options)


def modelled(problem, precision, given=None):
    """Every tensor of a SwiGLU step. Each GEMM reads the earlier results that are `given`, or else the model's own."""
    tensors, spans = {name: wide(value) for name, value in problem.tensors.items()}, problem.frame.spans
    x, w1, w2, prob, bias1, bias2 = (tensors[name] for name in ("x", "w1", "w2", "prob", "bias1", "bias2"))
    dy, group, found = wide(problem.seeds["y"]), problem.frame.group, {}

    def result(name, value, dtype=problem.dtype):
        found[name] = value.detach()
        return wide((given or {}).get(name, value.to(dtype)))

    def rounded(a, kernel=None):
        return recipes.rows(a, precision, kernel)

    def linear(a, w):
        return torch.cat([a[span] @ matrix.T for span, matrix in zip(spans, recipes.weights(w, precision))])

    def wgrad(a, b, kernel):
        parts = ((recipes.summed(a[span], precision, kernel), recipes.summed(b[span], precision)) for span in spans)
        return torch.stack([left @ right.T for left, right in parts])

    def act(c):
        gate, up = (c + bias1[group]).chunk(2, 1)
        return prob[:, None] * silu(gate) * up

    c = linear(rounded(x), w1)
    if precision in (None, "nvfp4"):
        h = rounded(result("h", act(c)))
    else:
        found["unrounded h"] = act(c)
        h = result("h", rounded(act(c)), torch.float64)
    leaves = [leaf.requires_grad_() for leaf in (result("product", c), prob, bias1, bias2)]
    shift, rebuilt = prob[:, None] * bias2[group], act(leaves[0])
    result("y", linear(h, w2) + shift)
    dc, *others = torch.autograd.grad([rebuilt, shift], leaves, [linear(rounded(dy, "dact"), w2.mT), dy])
    found |= dict(zip(("prob.grad", "bias1.grad", "bias2.grad"), others))
    dc, rebuilt = result("dc", dc), result("rebuilt", rebuilt)
    return found | {
        "x.grad": linear(rounded(dc, "dx"), w1.mT),
        "w1.grad": wgrad(dc, x, "dw1"),
        "w2.grad": wgrad(dy, rebuilt, "dw2"),
    }


def step_of(problem):
    extras = {name: problem.tensors[name] for name in problem.extras}
    return gt.Step(problem.offs, gt.swiglu, **extras, precision=problem.precision, seed=recipes.SEED)


def one_by_one(problem):
    kernels, dy, (x, w1, w2) = step_of(problem), problem.seeds["y"], map(problem.tensors.get, ("x", "w1", "w2"))
    h, product = kernels.fc1(x, w1)
    found = kernels.dact(dy, w2, product, ("dc", "h", "dprob", "dbias1", "dbias2"))
    return {
        "h": h if torch.is_tensor(h) else gt.dequantize(h.to("cpu")),
        "product": product,
        "y": kernels.fc2(h, w2),
        "dc": found["dc"],
        "rebuilt": found["h"],
        "x.grad": kernels.dx(found["dc"], w1),
        "w1.grad": kernels.dw1(found["dc"], x),
        "w2.grad": kernels.dw2(dy, found["h"]),
    } | {f"{name}.grad": found[f"d{name}"] for name in problem.extras}


@every_precision
def test_each_gemm_of_a_step_quantises_both_operands(precision, device):
    problem = mlp(device, precision)
    got = one_by_one(problem)
    assert_same_bits(problem.run(), got)
    expected = modelled(problem, precision, got)
    if "unrounded h" in expected:  # a last bit may flip a code, but far from every code
        h = expected["h"]
        assert (wide(got.pop("h")) - h).norm() < (expected["unrounded h"] - h).norm() / 2
    # Storing costs up to 2**-8 of an element, and FP8 tensor cores keep 13 bits. An operand that is left unquantised
    # would cost some 2**-5.
    for name, tensor in got.items():
        assert (wide(tensor) - expected[name]).abs().max() < 2**-7 * expected[name].abs().max(), name


@every_precision
def test_a_whole_step_has_the_rounding_errors_of_the_model(precision, device):
    """Flipped codes carry on through the step. Errors that were not the model's would be 1.4 times its own."""
    problem = mlp(device, precision)
    expected, exact = modelled(problem, precision), modelled(problem, None)
    got = problem.run()
    for name in ("y", "x.grad", "w1.grad", "w2.grad", "prob.grad", "bias1.grad"):
        assert got[name].dtype == problem.tensors.get(name.removesuffix(".grad"), problem.tensors["x"]).dtype
        assert (wide(got[name]) - expected[name]).norm() < (exact[name] - expected[name]).norm() / 3, name


@every_precision
def test_a_step_reads_operands_that_are_quantised_already_as_they_are(precision, device):
    problem, formats = mlp(device, precision), FORMATS[precision]
    x, w1 = (gt.quantize(problem.tensors[name].cpu(), of).to(device) for name, of in zip(("x", "w1"), formats))
    assert_identical(step_of(problem).fc1(x, w1)[1], gt.grouped_linear(x, w1, problem.offs))


def test_in_block_fp8_those_are_the_bits_of_plain_operands(device):
    problem, (of_rows, of_weights) = mlp(device, "fp8_block"), FORMATS["fp8_block"]
    kernels, expected = step_of(problem), one_by_one(problem)

    def quantized(tensor, format=of_rows):
        return gt.quantize(tensor.cpu(), format).to(device)

    w1, w2 = (quantized(problem.tensors[name], of_weights) for name in ("w1", "w2"))
    h, product = kernels.fc1(quantized(problem.tensors["x"]), w1)
    dx = kernels.dx(quantized(expected["dc"]), problem.tensors["w1"])
    assert_same_bits({"product": product, "y": kernels.fc2(h, w2), "x.grad": dx}, expected)


def test_the_other_gemms_of_a_step_do_too():
    problem = mlp("cpu", "mxfp8")
    kernels, x, dy = (
        step_of(problem),
        *(gt.quantize(each, "mxfp8") for each in (problem.tensors["x"], problem.seeds["y"])),
    )
    plain_x, plain_dy = (gt.dequantize(each, torch.bfloat16) for each in (x, dy))
    rest = problem.tensors["w2"], one_by_one(problem)["product"], ("dc", "h", "dprob", "dbias2")
    assert_identical(kernels.dact(dy, *rest), kernels.dact(plain_dy, *rest))
    assert_identical([kernels.dw1(dy, x), kernels.dw2(plain_dy, x)], [kernels.dw1(plain_dy, plain_x)] * 2)


def test_the_single_operations_take_a_precision(device):
    problem = mlp(device, "fp8_block")
    expected, kernels = one_by_one(problem), step_of(problem)
    x, w1 = (problem.tensors[name].requires_grad_() for name in ("x", "w1"))
    product = gt.grouped_linear(x, w1, problem.offs, precision="fp8_block")
    dx, dw = torch.autograd.grad(product, [x, w1], expected["dc"])
    assert_same_bits({"product": product, "x.grad": dx, "w1.grad": dw}, expected)
    assert_identical(
        gt.grouped_wgrad(expected["dc"], x, problem.offs, precision="fp8_block"), kernels.dw1(expected["dc"], x)
    )


@pytest.mark.parametrize("precision", ["fp8_block", "nvfp4"])
def test_moe_is_expert_mlp_on_sorted_rows(precision, device):
    problem = mlp(device, precision)
    ids = problem.frame.group[torch.randperm(problem.rows, generator=problem.random)].to(device)
    if precision == "nvfp4":  # a gradient is rounded by its place in the batch
        ids = ids.sort().values
    order, expected, tensors = ids.argsort(stable=True), problem.run(), problem.tensors
    unsorted = order.argsort()
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in problem.mapped(tensors, row=lambda rows: rows[unsorted]).items()
    }
    x, w1, w2, prob, bias1, bias2 = leaves.values()
    options = {"bias1": bias1, "bias2": bias2, "precision": precision, "seed": recipes.SEED}
    y = gt.moe(x, w1, w2, ids[:, None], prob[:, None], gt.swiglu, **options)
    gradients = torch.autograd.grad(y, list(leaves.values()), problem.seeds["y"][unsorted])
    got = {"y": y} | {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients)}
    assert_same_bits(problem.mapped(got, row=lambda rows: rows[order]), expected)


def test_weights_may_be_listed_or_transposed(device):
    problem = mlp(device, "fp8_block")
    expected, tensors = problem.run(), problem.tensors
    w1 = [matrix.clone().requires_grad_() for matrix in tensors["w1"]]
    w2 = tensors["w2"].mT.contiguous().requires_grad_()
    y = problem.call(tensors | {"w1": w1, "w2": w2.mT, "x": tensors["x"].requires_grad_()})
    y.backward(problem.seeds["y"])
    assert_same_bits({"y": y, "x.grad": tensors["x"].grad, "w1.grad": torch.stack([w.grad for w in w1])}, expected)
    # Nothing is promised between the layouts of a weight gradient.
    torch.testing.assert_close(w2.grad.mT, expected["w2.grad"], rtol=2**-7, atol=2**-12 * float(w2.grad.abs().max()))


def test_main_grad_takes_the_gradients(device):
    problem = mlp(device, "fp8_block")
    expected, tensors = problem.run(), problem.tensors
    for tensor in tensors.values():
        tensor.requires_grad_().main_grad = torch.zeros_like(tensor, dtype=torch.float32)
    for _ in range(2):
        problem.call(tensors, main_grad=True).backward(problem.seeds["y"])
    for name in ("w1", "w2"):
        assert tensors[name].grad is None
        assert_identical((tensors[name].main_grad / 2).bfloat16(), expected[f"{name}.grad"])


def test_autocast_leaves_the_master_weights_to_be_quantised(device):
    problem = mlp(device, "fp8_block")
    masters = {name: problem.tensors[name].float() * 1.001 for name in ("w1", "w2")}
    frozen = {name: gt.quantize(w.cpu(), "fp8_128x128").to(device) for name, w in masters.items()}
    expected = problem.call(problem.tensors | frozen)
    problem.tensors |= masters | {"x": problem.tensors["x"].float()}
    with torch.autocast(device, torch.bfloat16):
        state = problem.forward()
    assert_identical(state[0]["y"], expected)
    dw1 = problem.backward(*state)["w1.grad"]
    assert dw1.dtype == torch.float32 and not torch.equal(dw1, dw1.bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_results_keep_the_type_of_x(dtype):
    layer = experts("cpu", precision="mxfp8", dtype=dtype)
    y, dx, _, dw1, dw2 = step(layer, *batch("cpu", dtype=dtype))
    assert {y.dtype, dx.dtype, dw1.dtype, dw2.dtype} == {dtype}


def test_the_module_passes_its_precision_on_and_keeps_it_in_a_pickle():
    layer, (tokens, ids, weights) = (
        experts("cpu", precision="mxfp4", dtype=torch.bfloat16),
        batch("cpu", dtype=torch.bfloat16),
    )
    expected = gt.moe(tokens, layer.w1, layer.w2, ids, weights, gt.swiglu, precision="mxfp4")
    assert_identical(pickle.loads(pickle.dumps(layer))(tokens, ids, weights), expected)
    assert "precision=mxfp4" in repr(layer) and list(layer.state_dict()) == ["w1", "w2"]
    assert not torch.equal(gt.moe(tokens, layer.w1, layer.w2, ids, weights, gt.swiglu), expected)


@pytest.mark.gpu
def test_a_record_counts_the_workspace_with_the_gemm():
    problem = mlp("cuda", "mxfp8")
    with gt.record() as launches:
        problem.run()
    assert {launch.workspace for launch in launches if launch.kind == "quantize"} == {0}
    assert all(launch.workspace for launch in launches if launch.kind == "wgrad")


@pytest.mark.gpu
def test_a_gemm_with_a_precision_can_be_tuned():
    problem = mlp("cuda", "fp8_block")
    operands = problem.tensors["x"], problem.tensors["w1"], problem.offs
    [tuned] = gt.tune(lambda: gt.grouped_linear(*operands, precision="fp8_block"), remember=False, quiet=True)
    assert tuned.kernel == "fc1" and len(tuned.trials) > 1


X, W, OFFS = torch.ones(4, 64), torch.ones(2, 32, 64), gt.offsets([1, 3])
VALUE_MISTAKES = {
    "unknown precision `fp8_blok`; did you mean `fp8_block`?": lambda: gt.nn.Experts(2, 8, 8, precision="fp8_blok"),
    "unknown precision `bf16`": lambda: gt.grouped_wgrad(X, X, OFFS, precision="bf16"),
    "`w` has shape [2, 32, 63]; expected an even last dimension": lambda: gt.grouped_linear(
        X[:, 1:], W[..., 1:], OFFS, precision="mxfp4"
    ),
    "`w` has shape [32, 64]; expected [groups, n, k]": lambda: gt.grouped_linear(X, gt.quantize(W[0], "mxfp4"), OFFS),
    "`w2` has shape [2, 32, 64]": lambda: gt.expert_mlp(X, W, gt.quantize(W, "mxfp8"), OFFS, gt.relu),
    "`x` is fp8_128x128, whose blocks would span groups; expected fp8_1x128": lambda: gt.grouped_linear(
        gt.quantize(X, "fp8_128x128"), W, OFFS, precision="fp8_block"
    ),
    "`w` is fp8_row and transposed": lambda: gt.grouped_linear(
        X, gt.quantize(W.mT, "fp8_row").mT, OFFS, precision="fp8_block"
    ),
    "`scales` has shape [2, 1, 2]; expected [2, 1, 1], as fp8_128x128 has one for each block of 128 x 128": lambda: (
        gt.Quantized("fp8_128x128", W.to(torch.float8_e4m3fn), torch.ones(2, 1, 2))
    ),
}
TYPE_MISTAKES = {
    "`precision` is torch.float8_e4m3fn; expected None, 'fp8_block'": lambda: gt.grouped_linear(
        X, W, OFFS, precision=torch.float8_e4m3fn
    ),
    "`w1` has type f64; expected bf16, f16 or f32": lambda: gt.expert_mlp(
        X, W.double(), W.mT, OFFS, gt.relu, precision="mxfp8"
    ),
    "`x` has type f64; expected bf16, f16 or f32": lambda: gt.grouped_linear(X.double(), W, OFFS, precision="mxfp8"),
    "`x` is not quantised and `w` is fp8_128x128; expected both or neither": lambda: gt.grouped_linear(
        X, gt.quantize(W, "fp8_128x128"), OFFS
    ),
    "`x` is a Quantized; expected a tensor": lambda: gt.expert_mlp(gt.quantize(X, "mxfp8"), W, W.mT, OFFS, gt.relu),
    "`w[0]` is a Quantized; expected a tensor": lambda: gt.grouped_linear(X, [gt.quantize(W[0], "mxfp8")] * 2, OFFS),
}


@pytest.mark.parametrize("message", VALUE_MISTAKES | TYPE_MISTAKES)
def test_mistakes(message):
    with pytest.raises(ValueError if message in VALUE_MISTAKES else TypeError, match=re.escape(message)):
        (VALUE_MISTAKES | TYPE_MISTAKES)[message]()
