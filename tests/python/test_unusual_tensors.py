"""Tensors whose address and strides do not lead to their values are read rightly or refused, wherever they come in."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import grouptile as gt
from layers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")

ROWS, K, GROUPS = 8, 32, 2


def arguments(device):
    """Every tensor that the calls below take. A test replaces one."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=random).to(device, dtype)

    return {
        **{name: normal(ROWS, K) for name in ("x", "tokens", "c", "dy", "dc", "h", "product")},
        **{name: normal(GROUPS, K, K) for name in ("w", "w1", "w2")},
        **{name: normal(K, K) for name in ("w[0]", "w[1]")},
        **{name: normal(GROUPS, K) for name in ("bias", "bias1", "bias2")},
        "prob": normal(ROWS, dtype=torch.float32),
        "out": normal(GROUPS, K, K, dtype=torch.float32),
        "offs": gt.offsets([3, 5], device),
        "sizes": torch.tensor([3, 5], device=device),
        "topk_ids": torch.randint(GROUPS, (ROWS, 2), generator=random).to(device),
        "topk_weights": normal(ROWS, 2, dtype=torch.float32),
        "tensor_scale": torch.full([], 0.5, device=device),
    }


def linear(x, w, offs, bias, prob, **options):
    return gt.grouped_linear(x, w, offs, gt.silu(bias=bias, prob=prob), **options)


def mlp(x, w1, w2, offs, bias, prob, bias1, bias2):
    return gt.expert_mlp(x, w1, w2, offs, gt.silu(bias=bias), prob=prob, bias1=bias1, bias2=bias2)


def moe(tokens, w1, w2, ids, weights, bias, **options):
    return gt.moe(tokens, w1, w2, ids, weights, gt.silu(bias=bias), **options)


def autocast_linear(x, w, offs):
    with torch.autocast(offs.device.type, torch.float16):
        return gt.grouped_linear(x, w, offs)


def fc1(x, w1, offs, prob, bias1):
    return gt.Step(offs, gt.silu, prob=prob, bias1=bias1).fc1(x, w1)


# The names of each call's tensors, and the call.
CALLS = {
    "grouped_linear": ("x w offs bias prob", linear),
    "precision": ("x w offs bias prob", lambda *given: linear(*given, precision="fp8_block")),
    "autocast": ("x w offs", autocast_linear),
    "list": ("x w[0] w[1] offs", lambda x, first, second, offs: gt.grouped_linear(x, [first, second], offs)),
    "apply": ("c offs bias prob", lambda c, offs, bias, prob: gt.apply(gt.silu(bias=bias, prob=prob), c, offs)),
    "expert_mlp": ("x w1 w2 offs bias prob bias1 bias2", mlp),
    "moe": ("tokens w1 w2 topk_ids topk_weights bias", moe),
    "grouped_wgrad": ("dy x offs", gt.grouped_wgrad),
    "offsets": ("sizes", gt.offsets),
    "quantize": ("x tensor_scale", lambda x, scale: gt.dequantize(gt.quantize(x, "nvfp4", tensor_scale=scale))),
    "fc1": ("x w1 offs prob bias1", fc1),
    "fc2": ("h w2 offs bias2", lambda h, w2, offs, bias2: gt.Step(offs, gt.silu, bias2=bias2).fc2(h, w2)),
    "dact": ("dy w2 product offs", lambda dy, w2, c, offs: gt.Step(offs, gt.silu).dact(dy, w2, c, ["dc"])),
    "dx": ("dc w1 offs", lambda dc, w1, offs: gt.Step(offs, gt.silu).dx(dc, w1)),
    "dw1": ("dc x offs", lambda dc, x, offs: gt.Step(offs, gt.silu).dw1(dc, x)),
    "dw2": ("dy h offs", lambda dy, h, offs: gt.Step(offs, gt.silu).dw2(dy, h)),
}
DIFFERENTIABLE = ["grouped_linear", "precision", "list", "apply", "expert_mlp", "moe"]
PLACES = [(call, name) for call, (names, _) in CALLS.items() for name in names.split()]


def run(call, tensors):
    names, function = CALLS[call]
    return function(*(tensors[name] for name in names.split()))


def leaves_of(call, tensors):
    chosen = (tensors[name] for name in CALLS[call][0].split())
    return [tensor.requires_grad_() for tensor in chosen if tensor.is_floating_point()]


def naming(name):
    return f"`{re.escape(name)}`"


def zero(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def zero_view(tensor):
    """Its address is not null, but only its offset."""
    return zero(torch.stack([tensor, tensor]))[1]


def negated(tensor):
    return (-tensor)._neg_view()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def freed_view(tensor):
    return freed(torch.stack([tensor, tensor])[1])


def shortened(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)
    return tensor


def shortened_with_gaps(tensor):
    """Its storage could still hold as many elements as it has."""
    return shortened(torch.stack([tensor, tensor], -1)[..., 1])


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, which runs each operator on the tensor inside it."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, given=(), keywords=None):
        given, keywords = tree_map_only(cls, lambda each: each.inner, (given, keywords or {}))
        return operator(*given, **keywords)


class Hollow(Wrapper):
    """Hands itself on to grouptile's operators, so that they meet its null pointer."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, given=(), keywords=None):
        if operator.namespace != "grouptile":
            return super().__torch_dispatch__(operator, types, given, keywords)
        with torch._C._DisableTorchDispatch():
            return operator(*given, **keywords or {})


WITHOUT_STORAGE = [freed, freed_view, shortened, shortened_with_gaps, lambda it: freed(it.as_subclass(Tagged))]
NOT_DENSE = [
    torch.Tensor.to_sparse,
    lambda tensor: tensor.view(1, -1).to_sparse_csr(),
    lambda tensor: torch.nested.nested_tensor([tensor[None]]),
    lambda tensor: torch.nested.nested_tensor([tensor[None]], layout=torch.jagged),
    lambda tensor: tensor.cpu().float()[None].to_mkldnn(),
]


@pytest.mark.parametrize(("call", "name"), PLACES)
def test_lazy_tensors_are_read_rightly(call, name, device):
    tensors = arguments(device)
    assert_identical(run(call, tensors | {name: negated(tensors[name])}), run(call, tensors))
    if name != "tensor_scale":  # which must be positive
        expected = run(call, tensors | {name: torch.zeros_like(tensors[name])})
        for make in (zero, zero_view):
            assert_identical(run(call, tensors | {name: make(tensors[name])}), expected)


@pytest.mark.parametrize(("call", "name"), PLACES)
def test_a_tensor_that_is_not_all_in_memory_is_refused(call, name, device):
    tensors = arguments(device)
    for error, changes in ((ValueError, WITHOUT_STORAGE), (TypeError, NOT_DENSE)):
        for change in changes:
            unusual = change(tensors[name].clone())
            with pytest.raises(error, match=naming(name)):
                run(call, tensors | {name: unusual})


@pytest.mark.parametrize(("call", "name"), PLACES)
def test_a_subclass_is_read_rightly_or_refused(call, name, device):
    tensors = arguments(device)
    expected = tree_leaves(run(call, tensors))
    for make in (lambda tensor: tensor.as_subclass(Tagged), Wrapper, Hollow):
        try:
            got = tree_leaves(run(call, tensors | {name: make(tensors[name])}))
        except TypeError as error:
            assert re.search("tensor subclass|memory of its own", str(error))
            assert make is Hollow or call in ("precision", "quantize")
        else:
            assert_identical([each.as_subclass(torch.Tensor) for each in got], expected)


def test_conjugated_views():
    tensors = arguments("cpu")
    z = torch.complex(tensors["c"].float(), -tensors["c"].float()).conj()
    assert_identical(gt.apply(gt.silu, z.imag), gt.apply(gt.silu, tensors["c"].float()))
    with pytest.raises(TypeError, match="`c` has type torch.complex64"):
        gt.apply(gt.silu, z)


@pytest.mark.parametrize("call", DIFFERENTIABLE)
def test_incoming_gradients(call, device):
    tensors = arguments(device)
    leaves = leaves_of(call, tensors)
    y, dy = run(call, tensors), tensors["dy"]

    def gradients(output, seed=None):
        return list(torch.autograd.grad(output, leaves, seed, retain_graph=True))

    assert_identical(gradients(y.sgn().sum()), [torch.zeros_like(leaf) for leaf in leaves])
    for make in (negated, torch.Tensor.to_sparse, Wrapper):
        assert_identical(gradients(y, make(dy)), gradients(y, dy))
    for change in WITHOUT_STORAGE[:4]:
        with pytest.raises(ValueError, match="`grad_output`"):
            gradients(y, change(dy.clone()))


@pytest.mark.parametrize(("call", "name"), [place for place in PLACES if place[0] in DIFFERENTIABLE])
def test_lazy_tensors_in_the_backward_pass(call, name, device):
    results = []
    for change in (negated, torch.clone):
        tensors = arguments(device)
        tensors[name] = change(tensors[name])
        leaves = leaves_of(call, tensors)
        results.append(torch.autograd.grad(run(call, tensors), leaves, tensors["dy"]))
    assert_identical(*results)


@pytest.mark.parametrize("change", [freed, shortened])
@pytest.mark.parametrize(
    ("call", "name"), [(call, name) for call, name in PLACES if call in DIFFERENTIABLE and not name.startswith("topk")]
)
def test_storage_that_is_freed_before_the_backward_pass(call, name, change, device):
    tensors = arguments(device)
    leaves = leaves_of(call, tensors)
    y = run(call, tensors)
    change(tensors[name])
    with pytest.raises(ValueError, match=r"`w(\[\d\])?` needs" if "[" in name else "` needs .* bytes"):
        torch.autograd.grad(y, leaves, tensors["dy"])


@pytest.mark.parametrize("name", ["tokens", "w1", "w2", "bias"])
def test_freed_storage_in_a_compiled_graph(name, device):
    torch._dynamo.reset()
    tensors, graph = arguments(device), torch.compile(moe, fullgraph=True, backend="aot_eager")
    given = [tensors[each] for each in CALLS["moe"][0].split()]
    assert_identical(graph(*given), moe(*given))
    freed(tensors[name])
    with pytest.raises(ValueError, match="` needs .* bytes"):
        graph(*given)


def into_out(tensors, total):
    gt.grouped_wgrad(tensors["dy"], tensors["x"], tensors["offs"], out=total, accumulate=True)


def into_main_grad(tensors, total):
    w = tensors["w"].detach().requires_grad_()
    w.main_grad = total
    gt.grouped_linear(tensors["x"], w, tensors["offs"], main_grad=True).backward(tensors["dy"])


def into_a_list(tensors, total):
    w = [tensors[name].detach().requires_grad_() for name in ("w[0]", "w[1]")]
    w[0].main_grad, w[1].main_grad = tensors["out"][0].clone(), total
    gt.grouped_linear(tensors["x"], w, tensors["offs"], main_grad=True).backward(tensors["dy"])


@pytest.mark.parametrize(
    ("name", "write"), [("out", into_out), ("w.main_grad", into_main_grad), ("w[1].main_grad", into_a_list)]
)
def test_tensors_that_are_written(name, write, device):
    tensors = arguments(device)
    start = tensors["out"][1] if write is into_a_list else tensors["out"]
    write(tensors, expected := start.clone())
    assert not torch.equal(expected, start)
    write(tensors, total := negated(start))
    torch.testing.assert_close(total.resolve_neg(), expected)
    write(tensors, Wrapper(total := start.clone()))
    torch.testing.assert_close(total, expected)
    for error, changes in ((ValueError, [*WITHOUT_STORAGE, zero, zero_view]), (TypeError, NOT_DENSE)):
        for change in changes:
            unusual = change(start.clone())
            with pytest.raises(error, match=naming(name)):
                write(tensors, unusual)


@pytest.mark.parametrize("part", ["values", "scales", "tensor_scale"])
def test_parts_of_a_quantized_tensor(part, device):
    tensors = arguments(device)
    x, offs = tensors["x"], tensors["offs"]
    uses = {
        "quantized": gt.dequantize,
        "w": lambda w: gt.grouped_linear(x, w, offs),
        "w1": lambda w: gt.Step(offs, gt.silu).dx(x, w),
        "w2": lambda w: gt.expert_mlp(x, tensors["w1"], w.mT, offs, gt.silu),
    }
    for change in (freed, shortened):
        w, rows = gt.quantize(tensors["w"], "nvfp4"), gt.quantize(x, "nvfp4")
        change(getattr(w, part))
        change(getattr(rows, part))
        for name, use in uses.items():
            with pytest.raises(ValueError, match=naming(name)):
                use(w)
        with pytest.raises(ValueError, match="`x`"):
            gt.grouped_linear(rows, tensors["w"], offs)
        with pytest.raises(ValueError, match=naming(part)):
            gt.Quantized("nvfp4", w.values, w.scales, w.tensor_scale)


def test_lazy_scales(device):
    w = gt.quantize(arguments(device)["w"], "fp8_128x128")
    assert_identical(gt.dequantize(gt.Quantized(w.format, w.values, negated(w.scales))), gt.dequantize(w))
    assert not gt.dequantize(gt.Quantized(w.format, w.values, zero(w.scales))).any()
