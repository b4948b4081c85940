"""A workload as a whole layer: its weights, and a batch of tokens that have chosen their experts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import grouptile as gt
from workloads import NAMED, Contestant, Workload

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the tokens, their experts' ids and their weights
Step = Callable[[], Sequence[Tensor]]  # the output, then the gradients of the tokens, their weights, w1 and w2

BATCHES = 8  # in decoding, each with its own routing, so that weights come from memory and not from L2


def decoding(tokens: int) -> Workload:
    """Qwen3-30B's layer, with rows for `BATCHES` batches of so many tokens."""
    load = NAMED["qwen3-30b"]
    return replace(load, name=f"decode-{tokens}", rows=BATCHES * tokens * load.top)


class Problem:
    def __init__(self, load: Workload, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.load = load
        layer = gt.nn.Experts(load.experts, load.hidden, load.ffn, device=device, dtype=torch.bfloat16)
        self.w1, self.w2 = layer.w1, layer.w2
        popularity = (load.skew * torch.randn(load.experts, device=device)).exp()
        self.ids = torch.multinomial(popularity.expand(load.tokens, -1), load.top)
        self.weights = torch.randn(load.tokens, load.top, device=device).softmax(-1).bfloat16().requires_grad_()
        self.tokens = torch.randn(load.tokens, load.hidden, device=device).bfloat16().requires_grad_()
        self.dy = torch.randn_like(self.tokens)

    def ours(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = gt.moe(tokens, self.w1, self.w2, ids, weights, gt.swiglu)
        return y

    def step(self, forward: Forward) -> Step:
        leaves = (self.tokens, self.weights, self.w1, self.w2)
        return lambda: self.backward(forward(self.tokens, self.ids, self.weights), leaves)

    def backward(self, y: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        return y.detach(), *torch.autograd.grad(y, leaves, self.dy)

    def batches(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The arguments of a `Forward` for each batch of a `decoding` workload."""
        parts = (tensor.detach().chunk(BATCHES) for tensor in (self.tokens, self.ids, self.weights))
        return [(tokens.clone(), ids.clone(), weights.clone()) for tokens, ids, weights in zip(*parts)]


def difference(got: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The worst difference in any tensor, over that tensor's largest element. It is NaN if any element is."""
    pairs = zip(got, expected, strict=True)
    return float(torch.stack([(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in pairs]).max())


def peak_mib(step: Contestant) -> float:
    """The most that a step adds to the weights and the batch, gradients included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def saved_mib(forward: Callable[[], Tensor]) -> float:
    """What a forward pass allocates and keeps, beside its output."""
    before = torch.cuda.memory_allocated()
    y = forward()
    return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20
