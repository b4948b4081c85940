"""The operators under PyTorch's own machinery: compilers, fake tensors, checkpoints and autocast."""

import json
from functools import partial

import pytest
import torch
from test_process import assert_runs_in_a_new_process
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint

import grouptile as gt
from grouptile._ops import operators
from grouptile._ops.epilogues import Epilogues
from grouptile._runtime.layer import Options
from layers import FFN, GROUPS, HIDDEN, TOP, assert_identical, assert_near, batch, experts, step, with_gradients

SCALED = gt.Epilogue("""epilogue scaled(acc[row, 2*col], scale[group], gain = 1) {
    let gate, up = acc
    out h[row, col] = gain * scale * silu(gate) * up
    out total[group] = sum(h)
    out peak: bf16 = amax(h)
}""")


@pytest.fixture(autouse=True)
def no_earlier_graphs_and_no_recompiles():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def ends_for(x):
    return gt.offsets([3, 0, len(x) - 9, 5], x.device)


CALLS = {
    "grouped_linear": lambda act, x, w1, w2, offs, ids, weights: gt.grouped_linear(x, w1, offs, act),
    "apply": lambda act, x, w1, w2, offs, ids, weights: gt.apply(act, x, offs),
    "expert_mlp": lambda act, x, w1, w2, offs, ids, weights: gt.expert_mlp(x, w1, w2, offs, act, prob=weights[:, 0]),
    "moe": lambda act, x, w1, w2, offs, ids, weights: gt.moe(x, list(w1), w2, ids, weights, act),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_all_row_counts_and_numbers(name):
    def model(scale, gain, *arguments):
        result = CALLS[name](SCALED(scale=scale, gain=gain), *arguments)
        return result[0] + result.total.sum() + result.peak

    layer, scale, graph = experts("cpu"), torch.rand(GROUPS, dtype=torch.float64, requires_grad=True), compiled(model)
    for count, gain in [(37, 1.5), (50, 0.3), (11, 2.5)]:
        x, ids, weights = batch("cpu", count)
        arguments = (scale, gain, x, layer.w1, layer.w2, ends_for(x), ids, weights)
        leaves = [x, scale] if name == "apply" else [x, scale, layer.w1]
        assert_near(with_gradients(graph(*arguments), leaves), with_gradients(model(*arguments), leaves))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_gives_the_eager_bits(backend, device):
    layer = experts(device)
    graph = compiled(layer, backend)
    for count in (37, 300):
        assert_identical(step(layer, *batch(device, count), graph), step(layer, *batch(device, count)))


@pytest.mark.parametrize(("precision", "backend"), [("fp8_block", "aot_eager"), ("mxfp8", "inductor")])
def test_so_does_one_with_a_precision(precision, backend, device):
    layer = experts(device, precision=precision, dtype=torch.bfloat16)
    graph = compiled(layer, backend)
    for count in (37, 300):
        arguments = batch(device, count, torch.bfloat16)
        assert_identical(step(layer, *arguments, graph), step(layer, *arguments))


def test_the_single_operations_compile_with_a_precision():
    def model(x, w, offs):
        y = gt.grouped_linear(x, list(w), offs, gt.swiglu, precision="nvfp4", seed=1)
        return y + gt.grouped_wgrad(x.detach(), x.detach(), offs, precision="nvfp4", seed=2).sum()

    x, w = batch("cpu", dtype=torch.float32)[0], experts("cpu", dtype=torch.float32).w1
    assert_identical(*(with_gradients(each(x, w, ends_for(x)), [x, w]) for each in (compiled(model), model)))


def test_a_compiled_layer_saves_no_sorted_copy_either():
    layer = experts("cpu", gt.clamped_swiglu(limit=3), bias=True, learnable={"alpha": 1.5})
    graph = compiled(layer, "aot_eager_decomp_partition")
    assert_identical(step(layer, *batch("cpu"), graph), step(layer, *batch("cpu")))
    y = graph(*batch("cpu"))
    saved = [tensor.shape for tensor in y.grad_fn.saved_tensors]
    assert (37 * TOP, 2 * FFN) in saved and (37 * TOP, HIDDEN) not in saved


def test_a_compiled_weight_gradient():
    def accumulate(out, x, offs):
        gt.grouped_wgrad(x, x, offs, out=out, accumulate=True)
        return gt.grouped_wgrad(x, x, offs, dtype=torch.float32)

    x = batch("cpu")[0].detach()
    ours, theirs = (torch.ones(GROUPS, HIDDEN, HIDDEN, dtype=x.dtype) for _ in "ab")
    assert_identical([compiled(accumulate)(ours, x, ends_for(x)), ours], [accumulate(theirs, x, ends_for(x)), theirs])


def test_main_grad_breaks_the_graph_and_still_accumulates():
    layer = experts("cpu", main_grad=True, dtype=torch.float32)
    for w in layer.parameters():
        w.main_grad = torch.zeros_like(w)
    torch.compile(layer, backend="aot_eager")(*batch("cpu", dtype=torch.float32)).sum().backward()
    expected = experts("cpu", dtype=torch.float32)
    expected(*batch("cpu", dtype=torch.float32)).sum().backward()
    assert_identical(layer.w1.main_grad, expected.w1.grad)


@pytest.mark.gpu
def test_requests_for_determinism_are_read_when_a_graph_runs(monkeypatch):
    layer = experts("cuda", deterministic=False)
    graph = compiled(layer)
    for setting, expected in [("0", "atomic"), ("1", "slots")]:
        monkeypatch.setenv("GROUPTILE_DETERMINISTIC", setting)
        with gt.record() as launches:
            step(layer, *batch("cuda"), graph)
        assert {launch.reduce for launch in launches if launch.kind == "rows"} - {None} == {expected}


@pytest.mark.parametrize("name", ["grouped_linear", "apply", "grouped_wgrad", "expert_mlp", "moe"])
def test_opcheck(name):
    layer, (x, ids, weights) = experts("cpu", bias=True), batch("cpu", 11)
    both, offs = {"w1": layer.w1, "w2": layer.w2}, ends_for(x)
    operands = {
        "grouped_linear": (x, {"w": layer.w1}, [offs]),
        "apply": (x, {}, [offs]),
        "grouped_wgrad": (x.detach(), {}, [x.detach(), offs, None, torch.float32]),
        "expert_mlp": (x, both, [offs, None, layer.bias1, layer.bias2]),
        "moe": (x, both, [ids, weights, layer.bias1, None]),
    }[name]
    arguments = operators.operands(*operands, Epilogues(gt.clamped_swiglu(limit=2), None, None), Options())
    torch.library.opcheck(getattr(torch.ops.grouptile, name).default, arguments)


def test_a_program_that_the_first_release_exported_runs_unless_it_was_decomposed():
    x, w = batch("cpu")[0].detach(), experts("cpu").w1.detach()
    offs, act = ends_for(x), f"0.1.0 |{gt.swiglu}"
    got = torch.ops.grouptile.grouped_linear(x, [w], offs, act, "", [], "halves", None, None, None)
    assert_identical(got, [gt.grouped_linear(x, w, offs, gt.swiglu)])
    with pytest.raises(RuntimeError, match="export the model again"):
        torch.ops.grouptile.launch(json.dumps({"form": "linear", "kernel": "fc1"}), [x, offs, w])


@pytest.mark.parametrize("precision", [None, "mxfp4"])
def test_opcheck_of_both_passes_of_a_step(precision):
    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function.namespace == "grouptile":
                calls.append((function, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)))
            return function(*arguments, **options or {})

    dtype = torch.float32 if precision else torch.float64
    calls, layer = [], experts("cpu", precision=precision, dtype=dtype)
    with Calls():
        step(layer, *batch("cpu", 11, dtype))
    assert [function._opname for function, _ in calls] == ["launch", "launch"]
    for function, arguments in calls:
        torch.library.opcheck(function, arguments)


@pytest.mark.parametrize("precision", [None, "fp8_block", "mxfp4", "nvfp4"])
def test_meta_tensors(precision):
    layer = experts("meta", SCALED, bias=True, learnable={"scale": 1}, precision=precision)
    result = layer(*batch("meta"))
    result.y.sum().backward()
    described = [(tuple(tensor.shape), tensor.dtype) for tensor in result]
    assert described == [((37, HIDDEN), torch.bfloat16), ((GROUPS,), torch.float32), ((), torch.bfloat16)]
    assert all(parameter.grad.shape == parameter.shape for parameter in layer.parameters())
    with pytest.raises(ValueError, match="`w2`"):
        gt.expert_mlp(result.y, layer.w1, layer.w2.mT, ends_for(result.y), gt.swiglu)


@pytest.mark.parametrize("precision", [None, "fp8_block"])
def test_fake_cuda_tensors_need_no_gpu(precision):
    with FakeTensorMode(), torch.no_grad():
        new = partial(torch.empty, device="cuda", dtype=torch.bfloat16)
        ids = new(9, TOP, dtype=torch.int64)
        y = gt.moe(new(9, 8), new(4, 32, 8), [new(8, 16)] * 4, ids, new(9, TOP), gt.swiglu, precision=precision)
    assert (y.shape, y.dtype, y.device.type) == ((9, 8), torch.bfloat16, "cuda")


def test_a_row_count_that_depends_on_data():
    def model(x, keep, offs):
        return layer.forward_sorted(x[keep], offs).sum(0, keepdim=True)

    layer, x = experts("cpu"), batch("cpu")[0]
    arguments = (x, torch.arange(37) < 20, gt.offsets([5] * 4))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = with_gradients(compiled(model)(*arguments), [x, layer.w1])
    assert_identical(got, with_gradients(model(*arguments), [x, layer.w1]))


def test_an_exported_layer_runs_in_another_process(tmp_path):
    layer, arguments = experts("cpu", SCALED(gain=0.5), learnable={"scale": 2}), batch("cpu")
    model = torch.nn.Sequential(layer)
    model.forward = lambda *arguments: layer(*arguments).y
    torch.export.save(torch.export.export(model, arguments), tmp_path / "layer.pt2")
    torch.save(layer(*arguments).y, tmp_path / "y.pt")
    assert_runs_in_a_new_process(f"""
        import torch
        from layers import assert_identical, batch

        layer = torch.export.load("{tmp_path}/layer.pt2").module()
        assert_identical(layer(*batch("cpu")), torch.load("{tmp_path}/y.pt"))
    """)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "compiled"])
def test_checkpoints(kind, device):
    def gradients(call):
        tokens, ids, weights = batch(device)
        layer.zero_grad()
        call(tokens, ids, weights).sum().backward()
        return [tokens.grad, weights.grad, layer.w1.grad, layer.w2.grad]

    def call(*arguments):
        return checkpoint.checkpoint(layer, *arguments, use_reentrant=kind == "reentrant", **options)

    layer = experts(device)
    policy = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.grouptile.launch.default])
    options = {"context_fn": policy} if kind == "selective" else {}
    assert_identical(gradients(compiled(call) if kind == "compiled" else call), gradients(layer))


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
def test_autocast_casts_as_for_a_matmul(wrap, device):
    def model(tokens, ids, weights):
        with torch.autocast(device, torch.bfloat16):
            return layer(tokens, ids, weights) + gt.grouped_linear(tokens, layer.w1, offs)[:, :HIDDEN].detach()

    def by_hand(tokens, ids, weights):
        x, w1, w2 = tokens.bfloat16(), layer.w1.bfloat16(), layer.w2.bfloat16()
        return gt.moe(x, w1, w2, ids, weights, gt.swiglu) + gt.grouped_linear(x, w1, offs)[:, :HIDDEN].detach()

    layer, arguments = experts(device, dtype=torch.float32), batch(device, dtype=torch.float32)
    offs = ends_for(arguments[0])
    assert_identical(step(layer, *arguments, wrap(model)), step(layer, *arguments, by_hand))


@pytest.mark.parametrize("wrap", [lambda same: same, compiled], ids=["eager", "compiled"])
def test_inference_mode(wrap, device):
    layer = experts(device)
    with torch.inference_mode():
        got = wrap(layer)(*(tensor.detach() for tensor in batch(device)))
    assert_identical(got, layer(*batch(device)))
