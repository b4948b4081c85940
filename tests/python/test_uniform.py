"""`uniform()`: its numbers, its seed, and its replay."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from whole_rows import uniform

import grouptile as gt
from layers import GROUPS, HIDDEN, assert_identical, batch

TWO = gt.Epilogue("""
fn noise() = uniform()
epilogue two(acc[row, col]) {
    let unread = uniform()
    out first[row, col]: f32 = noise()
    out second[row, col]: f32 = noise()
}""")
NOISY = gt.Epilogue("epilogue noisy(acc[row, col]) { out h[row, col] = acc * uniform() }")


def ones(device, *shape):
    return torch.ones(shape or (40, 24), device=device, requires_grad=True)


def assert_replayed(call, x):
    """The gradient of `acc * uniform()` at 1 is its value. This returns the numbers."""
    y = call(x)
    assert_identical(torch.autograd.grad(y.sum(), x)[0], y.detach())
    return y.detach()


@pytest.mark.parametrize("seed", [0, -5, 2**64 - 1, 0x1234_5678_9ABC])
def test_the_numbers_depend_on_the_seed_the_place_the_row_and_the_column(seed, device):
    expected = [uniform(seed, place, torch.arange(300), 264).float().to(device) for place in (1, 2)]
    x, w = (torch.ones(shape, device=device, dtype=torch.bfloat16) for shape in [(300, 8), (3, 264, 8)])
    assert_identical(list(gt.grouped_linear(x, w, gt.offsets([37, 0, 263], device), TWO, seed=seed)), expected)
    assert_identical(list(gt.apply(pickle.loads(pickle.dumps(TWO)), ones(device, 300, 264), seed=seed)), expected)


def test_in_moe_the_row_is_the_tokens_choice(device):
    tokens, ids, weights = batch(device, dtype=torch.bfloat16)
    w1, w2 = (tokens.new_ones(GROUPS, *shape) for shape in [(24, HIDDEN), (HIDDEN, 24)])
    expected = uniform(3, 2, torch.arange(ids.numel()).view(ids.shape), 24).float().to(device)
    for routing in (ids, ids.flip(0)):
        assert_identical(gt.moe(tokens, w1, w2, routing, weights, TWO, seed=3).second, expected)


def test_they_look_independent_and_uniform():
    first, second = (each.detach() for each in gt.apply(TWO, ones("cpu", 512, 512), seed=0))
    following = gt.apply(TWO, ones("cpu", 512, 512), seed=1).first.detach()
    assert first.min() >= 0
    assert first.max() < 1
    neighbours = [first.roll(by, dim) for dim in (0, 1) for by in (1, 2, 8, 256)]
    for other in [second, following, first.T.roll(1, 0), first * 2**19 % 1, *neighbours]:
        counts = ((first * 16).long() * 16 + (other * 16).long()).flatten().bincount(minlength=256)
        assert 160 < ((counts - 1024) ** 2).sum() / 1024 < 370  # chi-square with 255 degrees of freedom, at 5 sigma


def test_the_printed_backward_draws_at_the_same_places():
    act = gt.Epilogue("epilogue f(acc[row, col]) { out h[row, col] = uniform() + acc * uniform() }")
    got = gt.apply(gt.Epilogue(str(act.grad())), ones("cpu"), seed=9)
    assert_identical(got, uniform(9, 1, torch.arange(40), 24).float())


def test_without_a_seed_it_follows_pytorchs_generator(device):
    def draws():
        torch.manual_seed(5)
        return [assert_replayed(lambda x: gt.apply(NOISY, x), ones(device)) for _ in range(2)]

    first, second = draws()
    assert not first.equal(second)
    assert_identical(draws(), [first, second])


def test_the_generator_advances_only_if_it_is_needed():
    state = torch.get_rng_state()
    gt.apply(gt.relu, ones("cpu"))
    gt.apply(NOISY, ones("cpu"), seed=1)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_it(reentrant, device):
    x = ones(device)
    y = checkpoint(lambda x: gt.apply(NOISY, x), x, use_reentrant=reentrant)
    y.sum().backward()
    assert_identical(x.grad, y.detach())


def test_a_compiled_function_draws_afresh_at_each_call(device):
    compiled = torch.compile(lambda x, seed=None: gt.apply(NOISY, x, seed=seed), fullgraph=True, backend="aot_eager")
    assert not assert_replayed(compiled, ones(device)).equal(assert_replayed(compiled, ones(device)))
    for seed in range(12):  # more than the limit on recompiles
        assert_identical(compiled(ones(device), seed), gt.apply(NOISY, ones(device), seed=seed))


@pytest.mark.gpu
def test_inductor_draws_afresh_and_replays():
    compiled = torch.compile(lambda x: gt.apply(NOISY, x), fullgraph=True)
    assert not assert_replayed(compiled, ones("cuda")).equal(assert_replayed(compiled, ones("cuda")))


@pytest.mark.gpu
def test_a_replayed_graph_draws_what_eager_calls_would():
    x, graph = ones("cuda").detach(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = gt.apply(NOISY, x)
    torch.manual_seed(2)
    eager = [gt.apply(NOISY, x) for _ in range(2)]
    torch.manual_seed(2)
    for expected in eager:
        graph.replay()
        assert_identical(y, expected)
    assert not eager[0].equal(eager[1])


def test_a_seed_may_be_a_tensor(device):
    seed = torch.tensor([-7], device=device)
    assert_identical(gt.apply(NOISY, ones(device), seed=seed), gt.apply(NOISY, ones(device), seed=-7))


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        (1.5, "is a float"),
        (True, "is a bool"),
        (2**64, "fits in 64 bits"),
        (torch.tensor(1.0), "has type f32"),
        (torch.tensor([1, 2]), "one element"),
    ],
)
def test_a_wrong_seed_is_named(seed, message):
    with pytest.raises((TypeError, ValueError), match=f"`seed`.*{message}"):
        gt.apply(NOISY, ones("cpu"), seed=seed)
