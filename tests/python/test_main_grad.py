"""A backward pass computes only what it is asked for, and treats `main_grad` as Megatron does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import grouptile as gt
from layers import GROUPS, assert_identical, batch, experts

SIZES = [5, 0, 20, 12]


class Layer:
    """A bf16 call of `function`. Each of its `weights` has a `main_grad` of ones."""

    def __init__(self, function, device, listed=False, dtype=torch.float32):
        module = experts(device, dtype=torch.bfloat16)
        self.function, self.offs = function, gt.offsets(SIZES, device)
        self.x, self.ids, self.prob = batch(device, dtype=torch.bfloat16)
        stacks = [module.w1] if function == "grouped_linear" else [module.w1, module.w2]
        self.operands = [[each.detach().clone().requires_grad_() for each in w] if listed else w for w in stacks]
        self.weights = sum(self.operands, []) if listed else stacks
        for w in self.weights:
            w.main_grad = torch.ones_like(w, dtype=dtype)

    def loss(self, main_grad=True):
        routing = (self.ids, self.prob) if self.function == "moe" else (self.offs,)
        y = getattr(gt, self.function)(self.x, *self.operands, *routing, gt.swiglu, main_grad=main_grad)
        return y.float().square().sum()

    def assert_totals(self, start, times, only=None):
        """Each `main_grad` holds `start + times * gradient`, within the rounding of a bf16 gradient and of itself."""
        for w, gradient in zip(self.weights, torch.autograd.grad(self.loss(False), self.weights)):
            expected = start + (times if only is None or w is only else 0) * gradient.float()
            own = 2**-7 if w.main_grad.itemsize == 2 else 1e-6
            assert ((w.main_grad - expected).abs() <= 2**-7 * (expected - start).abs() + own * expected.abs()).all()


@pytest.fixture(params=["grouped_linear", "expert_mlp", "moe"])
def function(request):
    return request.param


@pytest.mark.parametrize("listed", [False, True])
def test_the_gradient_of_the_input_alone_leaves_main_grad_as_it_is(function, listed, device):
    layer = Layer(function, device, listed)
    for w in layer.weights:
        w.grad_added_to_main_grad = False
    [dx] = torch.autograd.grad(layer.loss(), layer.x)
    layer.loss().backward(inputs=[layer.x])
    assert_identical(layer.x.grad, dx)
    assert dx.any() and not any(w.grad_added_to_main_grad or (w.main_grad != 1).any() for w in layer.weights)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_backward_that_is_split_in_two_adds_once(function, autocast, device):
    layer = Layer(function, device)
    for w in layer.weights if autocast else ():
        w.data = w.data.float()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = layer.loss()
        loss.backward(inputs=[layer.x], retain_graph=True)
        loss.backward(inputs=layer.weights)
        layer.assert_totals(1, 1)


@pytest.mark.parametrize("listed", [False, True])
def test_only_the_weight_that_is_asked_for_gets_its_gradient(function, listed, device):
    layer = Layer(function, device, listed)
    torch.autograd.grad(layer.loss(), layer.weights[-1], allow_unused=True)
    layer.assert_totals(1, 1, only=layer.weights[-1])


class Shapes(TorchDispatchMode):
    """Collects the shapes that operators return."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        outputs = result if isinstance(result, (list, tuple)) else [result]
        self.seen |= {output.shape for output in outputs if isinstance(output, torch.Tensor)}
        return result


def test_no_gradient_is_computed_in_vain(function):
    layer = Layer(function, "cpu")
    w1, loss = layer.weights[0], layer.loss(False)
    with Shapes() as for_x:
        torch.autograd.grad(loss, layer.x, retain_graph=True)
    with Shapes() as for_w:
        torch.autograd.grad(loss, w1)
    assert w1.shape in for_w.seen and not {w.shape for w in layer.weights} & for_x.seen
    assert function != "grouped_linear" or layer.x.shape not in for_w.seen


def test_a_pass_that_stops_at_the_output(function):
    layer = Layer(function, "cpu")
    routing = (layer.ids, layer.prob) if function == "moe" else (layer.offs,)
    y = getattr(gt, function)(layer.x, *layer.operands, *routing, gt.swiglu, main_grad=True)
    y.sum().backward(inputs=[y])
    assert y.grad.all() and layer.x.grad is None
    layer.assert_totals(1, 0)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_main_grad_is_added_to(dtype, listed, device):
    layer = Layer("expert_mlp", device, listed, dtype)
    layer.loss().backward()
    layer.assert_totals(1, 1)


@pytest.mark.parametrize("listed", [False, True])
def test_overwrite_main_grad(function, listed, device):
    layer = Layer(function, device, listed)
    for w in layer.weights:
        w.overwrite_main_grad = True
        w.main_grad.fill_(torch.nan)
    for _ in range(2):
        layer.loss().backward()
        layer.assert_totals(0, 1)


def test_each_matrix_of_a_list_has_its_own_flag_and_type(device):
    layer = Layer("grouped_linear", device, listed=True)
    for w in layer.weights[1:]:
        w.main_grad = torch.zeros_like(w)
    layer.weights[0].overwrite_main_grad = True
    layer.loss().backward()
    layer.assert_totals(0, 1)


def as_megatron_fsdp_has_it(w, dtype, calls):
    """`main_grad` does not exist until the backward pass asks for it, and then holds stale values."""
    bucket = torch.full([w.numel()], torch.nan, dtype=dtype, device=w.device)
    del w.main_grad
    w.__fsdp_param__, w.grad_added_to_main_grad = True, False
    w.get_main_grad = lambda: calls.append(w) or bucket.view(w.shape)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_megatron_fsdps_buffers(dtype, listed, device):
    layer, calls = Layer("moe", device, listed), []
    for w in layer.weights:
        as_megatron_fsdp_has_it(w, dtype, calls)
    loss = layer.loss()
    torch.autograd.grad(loss, layer.x, retain_graph=True)
    assert not calls
    loss.backward()
    assert len(calls) == (2 * GROUPS if listed else 2)
    assert all(w.grad_added_to_main_grad and w.grad is not None for w in layer.weights)
    layer.assert_totals(0, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_uses_overwrite_once(reentrant):
    w, x, offs = torch.ones(1, 8, 8, requires_grad=True), torch.ones(2, 8, requires_grad=True), gt.offsets([2])
    w.main_grad, w.overwrite_main_grad = torch.full_like(w, torch.nan), True
    for _ in range(2):
        uses = [
            checkpoint(lambda x: gt.grouped_linear(x, w, offs, main_grad=True), x, use_reentrant=reentrant)
            for _ in "ab"
        ]
        sum(uses).sum().backward()
        assert (w.main_grad == 4).all()


def test_a_weight_that_is_used_twice_overwrites_once(device):
    layer = Layer("grouped_linear", device)
    as_megatron_fsdp_has_it(layer.weights[0], torch.float32, [])
    (layer.loss() + layer.loss()).backward()
    layer.assert_totals(0, 2)
