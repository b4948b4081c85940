"""What a GEMM sees of each operand under a `precision`, in PyTorch. Results are float64, on the CPU."""

import torch
from torch.nn.functional import pad

import grouptile as gt

SEED = 2**40 + 7
KERNELS = ["fc1", "fc2", "dact", "dx", "dw1", "dw2"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
WORD = 2**32 - 1


def uniform(seed, kernel, lines, length):
    """The generator of `uniform()`, at the place that a kernel rounds its gradient with."""

    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B & WORD
        x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
        return x ^ x >> 16

    keys = [seed & WORD, seed >> 32, (seed ^ seed >> 32 ^ 0x1BD11BDA) & WORD]
    a, b = torch.arange(lines)[:, None] + keys[0] & WORD, WORD - KERNELS.index(kernel) + keys[1] & WORD
    for injection in range(1, 6):
        for by in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = a + b & WORD
            b = (b << by | b >> 32 - by) & WORD ^ a
        a, b = a + keys[injection % 3] & WORD, b + keys[(injection + 1) % 3] + injection & WORD
    return (mix(mix(torch.arange(length) ^ a) + b & WORD) >> 9) / 2**23


def e2m1(x, kernel=None):
    """Rounds to nearest, or stochastically for a `kernel`."""
    magnitude = x.abs().clamp(max=6)
    below = (torch.searchsorted(E2M1, magnitude.contiguous(), right=True) - 1).clamp(max=6)
    share = (magnitude - E2M1[below]) / E2M1.diff()[below]
    is_up = uniform(SEED, kernel, *x.shape) < share if kernel else (share > 0.5) | (share == 0.5) & (below % 2 == 1)
    return E2M1[below + is_up].copysign(x)


def mx(x, precision):
    blocks = pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    wanted = blocks.abs().amax(-1, keepdim=True).double() / (448 if precision == "mxfp8" else 6)
    scale = wanted.log2().ceil().clamp(min=-127).exp2()
    scaled = (blocks / scale).float()
    values = scaled.to(torch.float8_e4m3fn) if precision == "mxfp8" else e2m1(scaled)
    return (values.double() * scale).flatten(-2)[..., : x.shape[-1]]


def nvfp4(x, block_lines, shared, kernel=None):
    """A matrix in blocks of `block_lines` x 16. The dimensions `shared` have one second scale."""
    n, k = x.shape
    x = pad(x, (0, -k % 16, 0, -n % block_lines))
    amax = x.abs().unflatten(0, (-1, block_lines)).unflatten(2, (-1, 16)).amax((1, 3))
    amax = amax.repeat_interleave(block_lines, 0).repeat_interleave(16, 1)
    second = amax.amax(shared, keepdim=True) / (448 * 6)
    second = second.where(second > 0, 1)
    scale = (amax / 6 / second).clamp(2**-6, 448).to(torch.float8_e4m3fn).float()
    return (e2m1(x * (second.reciprocal() / scale), kernel).double() * scale * second)[:n, :k]


def hadamard(x):
    """Of each 16 along the lines. The sums go in pairs, which fixes their rounding."""
    blocks = pad(x, (0, -x.shape[1] % 16)).unflatten(1, (-1, 16)) * SIGNS / 4
    for distance in (1, 2, 4, 8):
        a, b = blocks.unflatten(2, (-1, 2, distance)).unbind(3)
        blocks = torch.stack([a + b, a - b], 3).flatten(2)
    return blocks.flatten(1)


def rows(x, precision, kernel=None):
    """A gradient names the `kernel` that reads it."""
    if precision is None:
        return x.detach().cpu().double()
    x = x.detach().cpu().float()
    if precision == "fp8_block":
        return gt.dequantize(gt.quantize(x, "fp8_1x128"), torch.float64)
    return nvfp4(x, 1, 1, kernel) if precision == "nvfp4" else mx(x, precision)


def weights(w, precision):
    if precision == "fp8_block":
        return gt.dequantize(gt.quantize(w.detach().cpu().float(), "fp8_128x128"), torch.float64)
    if precision == "nvfp4":
        return torch.stack([nvfp4(matrix, 16, (0, 1)) for matrix in w.detach().cpu().float()])
    return rows(w, precision)


def summed(group, precision, kernel=None):
    """One group's rows of an operand of a weight gradient, transposed."""
    if precision in (None, "fp8_block") or not len(group):
        return rows(group.T, None)
    lines = group.detach().cpu().float().T
    return nvfp4(hadamard(lines), 1, (0, 1), kernel) if precision == "nvfp4" else mx(lines, precision)
