"""`moe` has its kernels gather rows, which must give the bits of a step on sorted copies."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import grouptile as gt
from layers import assert_identical, with_gradients

GROUPS, TOP = 5, 3


def problem(count, hidden, ffn, contiguous="k", device="cuda"):
    random = torch.Generator().manual_seed(count)

    def drawn(*shape):
        return (torch.randn(shape, generator=random) / 4).to(device, torch.bfloat16)

    w1, w2 = drawn(GROUPS, 2 * ffn, hidden), drawn(GROUPS, hidden, ffn)
    w1, w2 = (w if contiguous == "k" else w.mT.contiguous().mT for w in (w1, w2))
    ids = torch.randint(1, GROUPS + 1, (count, TOP), generator=random).to(device)  # one group is empty, one id dropped
    return ids, [leaf.requires_grad_() for leaf in (drawn(count, hidden), w1, w2, drawn(count, TOP).float())]


def gathering(ids, leaves, **options):
    tokens, w1, w2, weights = leaves
    return with_gradients(gt.moe(tokens, w1, w2, ids, weights, gt.swiglu, **options), leaves)


def copying(ids, leaves, **options):
    tokens, w1, w2, weights = leaves
    keys, choices = ids.flatten().where(ids.flatten() >= 0, GROUPS).sort(stable=True)
    offs, owners, rows = (
        gt.offsets(torch.bincount(keys, minlength=GROUPS)[:GROUPS]),
        choices // TOP,
        choices.argsort().view(ids.shape),
    )
    x, prob = tokens.detach()[owners].requires_grad_(), weights.detach().view(-1)[choices].requires_grad_()
    y = gt.expert_mlp(x, w1, w2, offs, gt.swiglu, prob=prob, **options)
    seed = torch.arange(tokens.numel(), device=y.device).sin().view(tokens.shape).to(y.dtype)
    dx, dw1, dw2, dprob = torch.autograd.grad(y, (x, w1, w2, prob), seed[owners])
    return [*(sum(each.detach()[rows].float().unbind(1)).to(y.dtype) for each in (y, dx)), dw1, dw2, dprob[rows]]


@pytest.mark.gpu
@pytest.mark.parametrize("contiguous", ["k", "n"])
@pytest.mark.parametrize(
    "schedule", ["", "tile 48 x 256; cluster 2; stages 3", "tile 128 x 128; heights fixed", "cluster 1"]
)
def test_the_bits_are_those_of_sorted_copies(schedule, contiguous):
    for sizes in [(1, 8, 8), (700, 328, 136), (333, 64, 200), (90, 36, 24), (2000, 512, 64), (900, 72, 512)]:
        ids, leaves = problem(*sizes, contiguous)
        assert_identical(gathering(ids, leaves, schedule=schedule), copying(ids, leaves, schedule=schedule))


@pytest.mark.gpu
def test_a_dropped_token_may_hold_anything():
    ids, leaves = problem(300, 72, 40)
    ids[::7], ids[0] = -1, GROUPS
    expected = gathering(ids, leaves)
    leaves[0].detach()[::7] = torch.nan
    assert_identical(gathering(ids, leaves), expected)


@pytest.mark.parametrize("lying", ["misaligned", "strided"])
def test_tokens_may_lie_anyhow(lying, device):
    ids, (tokens, *rest) = problem(50, 64, 24, device=device)
    room = tokens.new_empty(50 * 70)
    moved = room[1 : 1 + 50 * 64].view(50, 64) if lying == "misaligned" else room.view(70, 50).T[:, :64]
    moved = moved.copy_(tokens.detach()).requires_grad_()
    assert_identical(gathering(ids, [moved, *rest]), copying(ids, [tokens, *rest]))


@pytest.mark.gpu
def test_a_mode_sees_the_same_step():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            return operator(*arguments, **keywords or {})

    ids, leaves = problem(200, 72, 40)
    with Passing():
        got = gathering(ids, leaves)
    assert_identical(got, gathering(ids, leaves))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_no_sorted_copy_is_stored(contiguous):
    ids, (tokens, w1, w2, weights) = problem(20_000, 1024, 8, contiguous)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = gt.moe(tokens.detach(), w1, w2[:, :8], ids, weights, gt.swiglu, schedule="backend hopper")
    torch.autograd.grad(y.sum(), w1)
    assert torch.cuda.max_memory_allocated() - before < tokens.nbytes
