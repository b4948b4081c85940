"""`gt.LoRA`, against the merged weight that it stands for."""

import pytest
import torch
from test_gather import problem
from torch.utils._python_dispatch import TorchDispatchMode

import grouptile as gt
from layers import FFN, GROUPS, HIDDEN, assert_identical, assert_near, batch, dtype_on, plain_moe, with_gradients

SIZES = [0, 209, 1, 17, 0, 40]
WIDE = gt.Epilogue("epilogue wide(acc[row, col]) { out y[row, col]: f32 = acc }")
WIDE_PAIR = gt.Epilogue("epilogue wide(acc[row, 2*col]) { out y[row, 2*col]: f32 = acc }")


def signs(*shape, device, dtype=torch.bfloat16):
    """Products of these are small integers, and so exact in every type."""
    return torch.randint(-1, 2, shape).to(device, dtype)


def by_group(x, w):
    """`x @ w[group].T` in float32, with zeros past the last group."""
    parts = x.float().split([*SIZES, len(x) - sum(SIZES)])
    return torch.cat([part @ matrix.T for part, matrix in zip(parts, [*w.float(), 0 * w[0].float()])])


def operands(device, rank, n=320, k=128, dtype=torch.bfloat16):
    torch.manual_seed(rank)
    shapes = (sum(SIZES) + 3, k), (len(SIZES), n, k), (len(SIZES), rank, k), (len(SIZES), n, rank)
    return *(signs(*shape, device=device, dtype=dtype) for shape in shapes), gt.offsets(SIZES, device)


@pytest.mark.parametrize("rank", [1, 3, 8, 16, 20, 48, 64, 80, 256])
@pytest.mark.parametrize("n", [100, 320])
def test_every_rank_gives_the_merged_weights_product(device, rank, n):
    x, w, a, b, offs = operands(device, rank, n)
    got = gt.grouped_linear(x, gt.LoRA(w, a, b, 0.5), offs, WIDE)
    assert_identical(got, by_group(x, w + 0.5 * b.float() @ a.float()))


@pytest.mark.parametrize(
    "pairs, n_major, dtype",
    [
        ("halves", False, torch.float16),
        ("halves", True, torch.bfloat16),
        ("interleave:1", False, torch.bfloat16),
        ("interleave:1", True, torch.bfloat16),
        ("interleave:32", False, torch.bfloat16),
        ("interleave:5", False, torch.bfloat16),
    ],
)
def test_pairs_and_layouts(device, pairs, n_major, dtype):
    x, w, a, b, offs = operands(device, 24, dtype=dtype)
    adapted = gt.LoRA(w.mT.contiguous(), b.mT.contiguous(), a.mT.contiguous()).mT if n_major else gt.LoRA(w, a, b)
    got = gt.grouped_linear(x, adapted, offs, WIDE_PAIR, pairs=pairs)
    assert_identical(got, by_group(x, w + b.float() @ a.float()))


@pytest.mark.parametrize(
    "format, precision", [("mxfp4", None), ("nvfp4", None), ("mxfp8", None), ("fp8_128x128", "fp8_block")]
)
def test_the_adapter_is_added_unquantised_to_a_quantised_base(device, format, precision):
    x, w, a, b, offs = operands(device, 16, n=384)
    base = gt.quantize(w * 3, format)
    got = gt.grouped_linear(x, gt.LoRA(base, a, b), offs, WIDE_PAIR, precision=precision)
    expected = gt.grouped_linear(x, base, offs, WIDE_PAIR, precision=precision) + by_group(x, b.float() @ a.float())
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-20 * float(expected.abs().max()))


def test_a_nan_in_one_groups_adapter_reaches_no_other(device):
    x, w, a, b, offs = operands(device, 3)
    expected = gt.grouped_linear(x, gt.LoRA(w, a, b), offs, WIDE)
    for tensor in (a[0], a[2], b[0], b[2], x[-3:]):
        tensor.fill_(torch.nan)
    expected[209] = torch.nan
    got = gt.grouped_linear(x, gt.LoRA(w, a, b), offs, WIDE)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def adapters(device, rank=8, dtype=None):
    """Each layer's base, `a` and `b`."""
    torch.manual_seed(1)
    shapes = [((n, k), (rank, k), (n, rank)) for n, k in ((2 * FFN, HIDDEN), (HIDDEN, FFN))]
    options = {"device": device, "dtype": dtype or dtype_on(device)}
    return [[(torch.randn(GROUPS, *s) / s[1] ** 0.5).to(**options).requires_grad_() for s in each] for each in shapes]


def merged(base, a, b, scale=2.0):
    return base.double() + scale * b.double() @ a.double()


def reference(tokens, w1, w2, ids, weights):
    return plain_moe(tokens.double(), w1, w2, ids, weights.double()).to(tokens.dtype)


@pytest.mark.parametrize("trained", ["012345xp", "1245xp", "1", "2", "4", "5", "x"])
def test_a_step_has_the_gradients_of_the_merged_weights(device, trained):
    (first, second), (tokens, ids, weights) = adapters(device), batch(device)
    named = dict(zip("012345xp", [*first, *second, tokens, weights]))
    leaves = [tensor for name, tensor in named.items() if tensor.requires_grad_(name in trained).requires_grad]
    got = gt.moe(tokens, gt.LoRA(*first, 2.0), gt.LoRA(*second, 2.0), ids, weights, gt.swiglu)
    expected = reference(tokens, merged(*first), merged(*second), ids, weights)
    assert_near(with_gradients(got, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize("format, precision", [("mxfp4", None), ("fp8_128x128", "fp8_block")])
def test_a_step_over_a_quantised_base(device, format, precision):
    (first, second), (tokens, ids, weights) = adapters(device, dtype=torch.float32), batch(device, dtype=torch.bfloat16)
    bases = [gt.quantize(each[0].detach(), format) for each in (first, second)]
    adapted = [gt.LoRA(base, *each[1:], 2.0) for base, each in zip(bases, (first, second))]
    plain = [merged(gt.dequantize(each.base), each.a, each.b) for each in adapted]
    leaves = [tokens, *first[1:], *second[1:]]
    got = with_gradients(gt.moe(tokens, *adapted, ids, weights, gt.swiglu, precision=precision), leaves)
    assert_near(got, with_gradients(reference(tokens, *plain, ids, weights), leaves))


def test_a_tokens_bits_do_not_depend_on_the_batch_or_the_schedule(device):
    w1, w2 = (gt.LoRA(*each) for each in adapters(device, 24, torch.bfloat16))
    tokens, ids, weights = batch(device, 300, torch.bfloat16)
    whole = gt.moe(tokens, w1, w2, ids, weights, gt.swiglu)
    with torch.no_grad():
        assert_identical(gt.moe(tokens[7:8], w1, w2, ids[7:8], weights[7:8], gt.swiglu), whole[7:8])
        assert_identical(gt.moe(tokens, w1, w2, ids, weights, gt.swiglu, schedule="tile 64 x 256"), whole)


def test_it_works_with_lists_biases_row_statistics_and_post():
    (first, second), (x, _, _) = adapters("cpu"), batch("cpu")
    bias1, prob = torch.randn(GROUPS, 2 * FFN).double().requires_grad_(), torch.rand(len(x)).double().requires_grad_()
    options = {"bias1": bias1, "prob": prob, "post": lambda y: y.softmax(-1)}
    leaves, offs = [x, bias1, prob, *first, *second], gt.offsets([5, 0, 20, 10])

    def step(w1, w2):
        y = gt.expert_mlp(x, w1, w2, offs, lambda gate, up: gate.softmax(-1) * up, **options)
        return with_gradients(y, leaves)

    listed = gt.LoRA(list(first[0]), *first[1:], 2.0)
    assert_near(step(listed, gt.LoRA(*second, 2.0)), step(merged(*first), merged(*second)))


def test_adapters_stack():
    (base, a, b), (_, c, d), x = adapters("cpu")[0], adapters("cpu", 3)[0], batch("cpu")[0]
    leaves, offs = [x, base, a, b, c, d], gt.offsets([5, 0, 20, 10])
    got = gt.grouped_linear(x, gt.LoRA(gt.LoRA(base, a, b, 2.0), c, d, 0.25), offs, gt.swiglu)
    expected = gt.grouped_linear(x, merged(merged(base, a, b), c, d, 0.25), offs, gt.swiglu)
    assert_near(with_gradients(got, leaves), with_gradients(expected, leaves))


def test_a_step_object_takes_it():
    (first, second), x, offs = adapters("cpu"), batch("cpu")[0].detach(), gt.offsets([5, 0, 20, 10])

    def run(w1, w2, step=gt.Step(offs, gt.swiglu)):  # noqa: B008
        h, product = step.fc1(x, w1)
        return [step.fc2(h, w2), step.dx(step.dact(x, w2, product, ["dc"])["dc"], w1)]

    assert_near(run(gt.LoRA(*first, 2.0), gt.LoRA(*second, 2.0)), run(merged(*first), merged(*second)))


def test_nothing_of_a_frozen_weights_size_is_made():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            results = function(*arguments, **keywords or {})
            for result in results if isinstance(results, list) else [results]:
                self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return results

    layers, (tokens, ids, weights) = adapters("cpu", 2), batch("cpu", 5)
    w1, w2 = (gt.LoRA(base.detach(), a, b) for base, a, b in layers)
    with Largest() as largest:
        gt.moe(tokens, w1, w2, ids, weights, gt.swiglu).sum().backward()
    assert 0 < largest.elements < w2.base.numel()
    assert all(factor.grad.abs().sum() > 0 for factor in (w1.a, w1.b, w2.a, w2.b))


def test_float32_adapters_under_autocast_and_compile(device):
    layers, (tokens, ids, weights) = adapters(device, dtype=torch.float32), batch(device, dtype=torch.float32)
    leaves = [tokens, *layers[0], *layers[1]]

    def forward(tokens, scale):
        with torch.autocast(device, torch.bfloat16):
            return gt.moe(tokens, gt.LoRA(*layers[0], scale), gt.LoRA(*layers[1], scale), ids, weights, gt.swiglu)

    eager = with_gradients(forward(tokens, 2.0), leaves)
    assert eager[0].dtype == torch.bfloat16
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_identical(with_gradients(compiled(tokens, 2.0), leaves), eager)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda w, a, b: (w, a.mT, b), ValueError, r"`w.a` has shape \[4, 32, 8\]; expected \[4, rank, 32\]"),
        (lambda w, a, b: (w, a[0], b), ValueError, r"`w.a` has shape \[8, 32\]; expected \[4, rank, 32\]"),
        (lambda w, a, b: (w, a[:, :0], b[..., :0]), ValueError, "with a rank of 1 or more"),
        (lambda w, a, b: (w, a, b[..., :4]), ValueError, r"`w.b` has shape \[4, 48, 4\]; expected \[4, 48, 8\]"),
        (lambda w, a, b: (w, a, b.long()), TypeError, "`w.b` has type torch.int64"),
        (lambda w, a, b: (w, a, None), TypeError, "`w.b` is a NoneType"),
        (lambda w, a, b: (w, a, b, torch.ones(())), TypeError, "`w.scale` is a Tensor; expected a number"),
    ],
)
def test_a_wrong_adapter_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gt.grouped_linear(batch("cpu")[0], gt.LoRA(*change(*adapters("cpu")[0])), gt.offsets([5, 0, 20, 10]))


def test_a_second_derivative_is_refused():
    x = batch("cpu")[0]
    y = gt.grouped_linear(x, gt.LoRA(*adapters("cpu")[0]), gt.offsets([5, 0, 20, 10]))
    with pytest.raises(RuntimeError, match="no second derivative with a `LoRA`"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "projection"), [(8, ["narrow", "sum_slots"]), (40, ["rows"])])
def test_a_factor_whose_ranks_are_not_contiguous_is_transposed(rank, projection):
    x, w, a, b, offs = operands("cuda", rank, n=328)
    with gt.record() as launches:
        got = gt.grouped_linear(x, gt.LoRA(w, a, b.mT.contiguous().mT), offs, WIDE)
    assert [launch.kind for launch in launches] == [*projection, "repack", "rows"]
    assert_identical(got, by_group(x, w + b.float() @ a.float()))


@pytest.mark.parametrize("k", [0, 8, 100, 1000])
def test_rows_of_any_length_and_strides_are_projected(device, k):
    x, w, a, b, offs = operands(device, 16, k=k)
    x, expected = x * (torch.rand(x.shape, device=device) < 0.1), w + b.float() @ a.float()
    for view in (x, x.T.contiguous().T):
        assert_identical(gt.grouped_linear(view, gt.LoRA(w, a, b), offs, WIDE), by_group(x, expected))


@pytest.mark.parametrize("rank", [16, 40])
def test_moe_has_the_bits_of_its_sorted_rows(device, rank):
    """A GEMM that gathers adds the adapter's product in its epilogue, and one that does not in its mainloop."""
    ids, (tokens, *bases, weights) = problem(333, 328, 264, device=device)
    factors = [torch.randn_like(part).requires_grad_() for w in bases for part in (w[:, :rank], w[..., :rank])]
    adapted = gt.LoRA(bases[0].detach(), *factors[:2]), gt.LoRA(bases[1].detach(), *factors[2:])
    ids, weights, dy = ids[:, :1], weights[:, :1], torch.randn_like(tokens)
    order, offs = ids.flatten().argsort(stable=True), gt.offsets(torch.bincount(ids.flatten())[:-1])
    rows = gt.expert_mlp(tokens[order], *adapted, offs, gt.swiglu, prob=weights[order, 0])[order.argsort()]
    y = gt.moe(tokens, *adapted, ids, weights, gt.swiglu)
    assert_identical(*([each, *torch.autograd.grad(each, [tokens, *factors], dy)] for each in (y, rows)))
    assert_identical(gt.moe(tokens[:20], *adapted, ids[:20], weights[:20], gt.swiglu), rows[:20])


LONG = [1025, 0, 512, 513, 1, 2700, 1024]


@pytest.mark.parametrize(("rank", "n", "k", "dtype"), [(5, 261, 3, torch.float16), (16, 40, 520, torch.bfloat16)])
def test_long_groups_have_exact_gradients(device, rank, n, k, dtype):
    """On the GPU, such groups are summed in parts. The rows past the last group hold NaN."""
    torch.manual_seed(0)
    shapes = (sum(LONG) + 3, k), (sum(LONG) + 3, n), (len(LONG), n, k), (len(LONG), rank, k), (len(LONG), n, rank)
    x, dy, w, a, b = (signs(*shape, device=device, dtype=dtype) for shape in shapes)
    x[-3:], dy[-3:] = torch.nan, torch.nan
    y = gt.grouped_linear(x, gt.LoRA(w, a.requires_grad_(), b.requires_grad_()), gt.offsets(LONG, device))
    whole = [of_dy.T @ of_x for of_dy, of_x in zip(dy[:-3].double().split(LONG), x[:-3].double().split(LONG))]
    expected = b.double().mT @ torch.stack(whole), torch.stack(whole) @ a.double().mT
    assert_identical(torch.autograd.grad(y, [a, b], dy), [each.detach().to(dtype) for each in expected])


def test_a_factors_gradient_depends_neither_on_other_groups_nor_on_other_gradients(device):
    torch.manual_seed(0)
    shapes = (sum(LONG), 40), (sum(LONG), 328), (len(LONG), 328, 40), (len(LONG), 16, 40), (len(LONG), 328, 16)
    x, dy, w, a, b = (torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)

    def gradients(wanted, first=0):
        rows, factors = slice(sum(LONG[:first]), None), [each[first:].clone() for each in (a, b)]
        leaves = [factors[index].requires_grad_() for index in wanted]
        y = gt.grouped_linear(x[rows], gt.LoRA(w[first:], *factors), gt.offsets(LONG[first:], device))
        return torch.autograd.grad(y, leaves, dy[rows])

    both = gradients([0, 1])
    assert_identical([*gradients([0]), *gradients([1])], both)
    assert_identical(gradients([0, 1], first=5), [each[5:] for each in both])


@pytest.mark.gpu
def test_kernels_that_run_side_by_side_repeat_their_bits_eagerly_and_in_a_graph():
    ids, (tokens, *bases, weights) = problem(20_000, 1032, 264)
    factors = [(part / 4).detach().requires_grad_() for w in bases for part in (w[:, :16], w[..., :16].contiguous())]
    adapted = gt.LoRA(bases[0].detach(), *factors[:2]), gt.LoRA(bases[1].detach(), *factors[2:])

    def step(leaves=(tokens, *factors)):
        return with_gradients(gt.moe(tokens, *adapted, ids, weights, gt.swiglu), leaves)

    with gt.record() as launches:
        expected = step()
    assert "wgrad" not in [launch.kind for launch in launches]
    for at, leaf in enumerate([tokens, *factors], 1):
        assert_identical(step([leaf])[1], expected[at])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(10):
        graph.replay()
        assert_identical([replayed, step()], [expected, expected])


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "k", "rows_per_sm"), [(16, 776, 300), (5, 264, 1300), (9, 8, 700)])
def test_a_large_batch_is_projected_without_slots_and_with_the_same_bits(rank, k, rows_per_sm):
    torch.manual_seed(0)
    count = rows_per_sm * torch.cuda.get_device_properties().multi_processor_count // 2
    shapes = (count, k), (count, 2), (3, 48, k), (3, rank, k), (3, 48, rank), (3, k, 24), (3, rank, 24), (3, k, rank)
    tokens, weights, *parts = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    adapted, dy = (gt.LoRA(*parts[:3], 0.3), gt.LoRA(*parts[3:], 0.3)), torch.randn_like(tokens)
    ids = torch.randint(0, 4, (count, 2), device="cuda")  # 3 is no expert

    def step(chosen):
        x = tokens[chosen].requires_grad_()
        with gt.record() as launches:
            y = gt.moe(x, *adapted, ids[chosen], weights[chosen], gt.swiglu)
            return y.detach(), *torch.autograd.grad(y, x, dy[chosen]), [launch.kind for launch in launches]

    *whole, kinds = step(slice(None))
    *in_pieces, of_pieces = zip(*(step(slice(first, first + 4000)) for first in range(0, count, 4000)))
    assert (kinds.count("narrow"), kinds.count("sum_slots"), of_pieces[0].count("sum_slots")) == (4, 0, 4)
    assert_identical(whole, [torch.cat(pieces) for pieces in in_pieces])

    # With `b` frozen, a projection runs beside the gradient of `a`. With `b` trained, it has slots.
    def of_a(trained):
        own = [part.detach().requires_grad_(at in trained) for at, part in enumerate(parts)]
        y = gt.moe(tokens, gt.LoRA(*own[:3], 0.3), gt.LoRA(*own[3:], 0.3), ids, weights, gt.swiglu)
        return torch.autograd.grad(y, [own[at] for at in trained], dy)[:2]

    assert_identical(of_a([1, 4]), of_a([1, 4, 2, 5]))
