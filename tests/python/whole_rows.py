"""The examples that have row statistics or random numbers, and a layer of them, in float64 PyTorch."""

import torch
from activations import example
from torch.nn import functional as F

import grouptile as gt
from layers import GROUPS, HIDDEN, batch

WORD = 2**32 - 1


def uniform(seed, place, rows, cols):
    """The generator as the manual defines it, for a tensor of row numbers."""
    keys = [seed & WORD, seed >> 32 & WORD]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = (rows.cpu().long()[..., None] + keys[0]) & WORD, torch.tensor((place + keys[1]) & WORD)
    for round in range(20):
        by = [13, 15, 26, 6, 17, 29, 16, 24][round % 8]
        a = (a + b) & WORD
        b = ((b << by | b >> 32 - by) & WORD) ^ a
        if round % 4 == 3:
            count = round // 4 + 1
            a, b = (a + keys[count % 3]) & WORD, (b + keys[(count + 1) % 3] + count) & WORD

    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B & WORD
        x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
        return x ^ x >> 16

    return (mix((mix(torch.arange(cols) ^ a) + b) & WORD) >> 9).double() / 2**23


def straight_through(value, x):
    return x + (value - x).detach()


def swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def polynorm(acc, u, a1, a2, a3, b):
    gate, up = acc.chunk(2, -1)
    normed = [F.rms_norm(gate**power, gate.shape[-1:], eps=1e-6) for power in (1, 2, 3)]
    return (a1 * normed[0] + a2 * normed[1] + a3 * normed[2] + b) * up


def sub_ln(acc, u, gamma, beta):
    return F.layer_norm(swiglu(acc), gamma.shape[-1:]) * gamma + beta


def dropout(acc, u):
    return swiglu(acc) * (u >= 0.1) / 0.9


def int8_qat(acc, u):
    x = swiglu(acc)
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return straight_through((x / step).round() * step, x)


def stochastic_rounding(acc, u):
    return straight_through((swiglu(acc) * 8 + u).floor() / 8, swiglu(acc))


# Each takes the product, the random numbers of the first place, and its inputs.
BY_ROW = {function.__name__: function for function in (polynorm, sub_ln, dropout, int8_qat, stochastic_rounding)}


class Layer:
    """A gated layer with one of those activations. Its columns span several tiles, and the last is not full."""

    SEED = 2**63 + 12345

    def __init__(self, name, device, dtype, count=150, cols=200):
        self.act, self.function, self.dtype, self.cols = example(name), BY_ROW[name], dtype, cols
        tokens, self.ids, weights = batch(device, count, dtype)
        self.ids[::7, 1] = -1
        random, wide = torch.Generator().manual_seed(1), torch.promote_types(dtype, torch.float32)

        def drawn(shape, dtype, scale=1.0, mean=0.0):
            return (mean + scale * torch.randn(shape, generator=random)).to(device, dtype).requires_grad_()

        shapes = {"polynorm": dict.fromkeys(["a1", "a2", "a3", "b"], ())}
        shapes["sub_ln"] = dict.fromkeys(["gamma", "beta"], (GROUPS, cols))
        self.inputs = {input: drawn(shape, wide, 0.1, 0.5) for input, shape in shapes.get(name, {}).items()}
        self.leaves = {"tokens": tokens, "weights": weights} | self.inputs
        self.leaves["w1"] = drawn((GROUPS, 2 * cols, HIDDEN), dtype, HIDDEN**-0.5)
        self.leaves["w2"] = drawn((GROUPS, HIDDEN, cols), dtype, cols**-0.5)

    def ours(self, count=None, **options):
        tokens, weights, w1, w2 = map(self.leaves.get, ["tokens", "weights", "w1", "w2"])
        act = self.act(**self.inputs)
        return gt.moe(tokens[:count], w1, w2, self.ids[:count], weights[:count], act, seed=self.SEED, **options)

    def plain(self):
        """The product is rounded wherever ours is, so that both see the same steps and maxima."""
        leaves, ids = {name: leaf.cpu().double() for name, leaf in self.leaves.items()}, self.ids.cpu()
        acc = torch.einsum("th,tjnh->tjn", leaves["tokens"], leaves["w1"][ids])
        if "row_" in str(self.act):
            acc = straight_through(acc.to(self.dtype).double(), acc)
        u = uniform(self.SEED, 0, torch.arange(ids.numel()).view(ids.shape), self.cols)
        inputs = {name: leaves[name][ids] if leaves[name].ndim else leaves[name] for name in self.inputs}
        y = torch.einsum("tjf,tjhf->tjh", self.function(acc, u, **inputs), leaves["w2"][ids])
        return (torch.where(ids >= 0, leaves["weights"], 0)[..., None] * y).sum(1).to(self.ids.device, self.dtype)
