"""`moe`'s own sort and sum, against PyTorch's."""

import pytest
import torch

import grouptile as gt
from grouptile._runtime.launch import launch
from grouptile._runtime.layer import Options, Request, layer_for
from layers import assert_identical


def routed(ids, weights, groups):
    tokens, w = (
        torch.ones(shape, dtype=torch.bfloat16, device=ids.device) for shape in [(len(ids), 8), (groups, 8, 8)]
    )
    arguments = {"tokens": tokens, "w1": w, "w2": w, "topk_ids": ids, "topk_weights": weights}
    results = launch(layer_for("moe", gt.relu, Options()), Request("training"), arguments)
    return [results[f"route.{name}"].flatten() for name in ("offs", "prob", "tokens", "choices", "rows")]


def assert_stably_sorted(ids, groups, dtype=torch.float32):
    weights = torch.rand(ids.shape[::-1], device=ids.device).to(dtype).T
    flat = ids.flatten().long()
    keys, choices = flat.where((flat >= 0) & (flat < groups), groups).sort(stable=True)
    ends = torch.bincount(keys, minlength=groups + 1)[:groups].cumsum(0)
    expected = [
        ends.int(),
        weights.flatten()[choices],
        (choices // max(ids.shape[1], 1)).int(),
        choices.int(),
        choices.argsort().int(),
    ]
    assert_identical(routed(ids, weights, groups), expected)


@pytest.mark.parametrize(
    ("tokens", "top", "groups"),
    [
        (0, 2, 3),
        (5, 0, 3),
        (1, 8, 128),
        (4, 8, 2),
        (3, 5, 2000),
        (33, 1, 1),
        (129, 8, 1023),
        (128, 8, 1024),
        (700, 11, 4096),
        (8192, 8, 64),
    ],
)
def test_the_sort_is_stable(tokens, top, groups, device):
    torch.manual_seed(0)
    assert_stably_sorted(torch.randint(-1, groups + 1, (tokens, top), device=device), groups)


@pytest.mark.gpu
def test_a_million_choices_of_one_expert_or_of_many():
    torch.manual_seed(0)
    assert_stably_sorted(torch.full((1 << 17, 9), 2, device="cuda"), 4)
    assert_stably_sorted(torch.randint(1500, (1 << 17, 9), device="cuda"), 1500)


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_ids_of_any_type_and_stride(dtype, weights, device):
    torch.manual_seed(0)
    ids, limits = torch.randint(7, (300, 6), device=device).to(dtype), torch.iinfo(dtype)
    ids[3], ids[4], ids[5] = limits.min, limits.max, limits.max // 2 + 2  # the last is 1 in its low bits
    for view in (ids, ids[:, :3], ids[::2, ::2], ids[:1].expand(40, 6)):
        assert_stably_sorted(view, 5, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("top", "hidden"), [(0, 16), (1, 8), (3, 21), (8, 264), (19, 40)])
def test_the_sum_follows_the_order_of_the_ids(top, hidden, dtype, device):
    torch.manual_seed(0)
    tokens, w1, w2 = (torch.randn(shape, device=device).to(dtype) for shape in [(50, 16), (6, 8, 16), (6, hidden, 8)])
    ids, weights = torch.randint(6, (50, top), device=device), torch.randn(50, top, device=device).exp()
    expected = torch.zeros(50, hidden, device=device)
    for choice in range(top):
        expected += gt.moe(tokens, w1, w2, ids[:, choice, None], weights[:, choice, None], gt.relu)
    assert_identical(gt.moe(tokens, w1, w2, ids, weights, gt.relu), expected.to(dtype))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("ffn", [128, 512])
def test_a_step_is_at_most_11_launches_and_all_are_ours(ffn):
    layer = gt.nn.Experts(8, 256, ffn, device="cuda", dtype=torch.bfloat16, schedule="backend hopper")
    tokens = torch.randn(500, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    ids, weights = torch.randint(8, (500, 2), device="cuda"), torch.rand(500, 2, device="cuda", requires_grad=True)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            torch.autograd.grad(layer(tokens, ids, weights), [tokens, weights, *layer.parameters()], tokens.detach())
            torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    assert 6 <= len(names) <= 11 and all(name.startswith("grouptile_") for name in names), names


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "top", "groups"), [(70, 3, 2), (40, 43, 5), (9001, 7, 6), (9000, 4, 1030)])
def test_a_wide_layer_has_its_tokens_copied_as_they_are_routed(count, top, groups):
    torch.manual_seed(0)
    room, w1, w2 = (
        torch.randn(shape, device="cuda").bfloat16() for shape in [(count, 56), (groups, 1024, 24), (groups, 8, 1024)]
    )
    ids, weights = torch.randint(-1, groups, (count, top), device="cuda"), torch.rand(count, top, device="cuda")
    with gt.record() as launches:
        got = gt.moe(room[:, 8:32], w1, w2, ids, weights, gt.relu)
    assert [launch.kind for launch in launches] == ["route", "rows", "rows", "combine"]
    misaligned = room.flatten().roll(1).view_as(room)[:, 9:33]  # these are copied by a kernel of their own
    assert_identical(got, gt.moe(misaligned, w1, w2, ids, weights, gt.relu))
