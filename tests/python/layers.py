"""Seeded layers of experts, and the same layer in plain PyTorch."""

import torch
from torch.nn import functional as F

import grouptile as gt

GROUPS, HIDDEN, FFN, TOP = 4, 32, 24, 2
STARRELU = gt.Epilogue("""
epilogue starrelu(acc[row, col], scale[group], shift) {
    out h[row, col] = scale * relu(acc) ** 2 + shift
}""")


def dtype_on(device):
    return torch.float64 if device == "cpu" else torch.bfloat16


def experts(device, act=gt.swiglu, **options):
    torch.manual_seed(0)
    return gt.nn.Experts(GROUPS, HIDDEN, FFN, act, device=device, **{"dtype": dtype_on(device)} | options)


def batch(device, count=37, dtype=None):
    """Tokens, ids and weights. The last expert gets nothing."""
    random = torch.Generator().manual_seed(count)
    tokens = torch.randn(count, HIDDEN, generator=random).to(device, dtype or dtype_on(device))
    ids = torch.randint(GROUPS - 1, (count, TOP), generator=random).to(device)
    weights = torch.rand(count, TOP, generator=random).to(device, torch.promote_types(tokens.dtype, torch.float32))
    return tokens.requires_grad_(), ids, weights.requires_grad_()


def plain_moe(tokens, w1, w2, ids, weights, bias1=None, bias2=None):
    """Every SwiGLU expert on every token, in float32 or better."""
    wide = torch.promote_types(tokens.dtype, torch.float32)
    c = torch.einsum("th,gnh->tgn", tokens.to(wide), w1.to(wide)) + (0 if bias1 is None else bias1)
    gate, up = c.chunk(2, -1)
    y = torch.einsum("tgf,ghf->tgh", F.silu(gate) * up, w2.to(wide)) + (0 if bias2 is None else bias2)
    chosen = ids[..., None] == torch.arange(len(w1), device=ids.device)
    return (torch.where(chosen, weights[..., None], 0).sum(1)[..., None] * y).sum(1).to(tokens.dtype)


def with_gradients(y, leaves):
    seed = torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, leaves, seed)]


def step(layer, tokens, ids, weights, call=None):
    """The output and every gradient."""
    leaves = [leaf for leaf in (tokens, weights, *layer.parameters()) if leaf.requires_grad]
    return with_gradients((layer if call is None else call)(tokens, ids, weights), leaves)


def saved_transposes(y):
    """The shapes of the FP8 weights that a layer's output holds for its backward."""
    return [each.shape for each in y.grad_fn.saved_tensors if each.dtype == torch.uint8]


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_near(got, expected):
    """Within a few roundings of the output's type, measured against each tensor's largest element."""
    share = {torch.float64: 1e-12, torch.float32: 1e-5}.get(expected[0].dtype, 3e-2)
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=share * float(theirs.abs().max()))
