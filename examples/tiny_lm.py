"""A small mixture-of-experts language model over bytes, and text to train it on.

The text is the help topics of Python's language reference, which ship with the interpreter as `pydoc_data.topics`
(copyright Python Software Foundation, under the PSF License).
"""

from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 128, 32, 64, 4, 2
EXPERTS, TOP_K, FFN = 8, 2, 64


def batches(size: int, device: torch.device) -> Iterator[Tensor]:
    """Endless `[size, CONTEXT + 1]` windows of the text, the same on every run."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    windows, generator = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (size,), generator=generator)].to(device)


class Block(nn.Module):
    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), experts

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        tokens = self.norm2(x).flatten(0, 1)
        scores, ids = self.router(tokens).float().topk(TOP_K)
        return torch.add(x, self.experts(tokens, ids, scores.softmax(-1)).view_as(x))


class Model(nn.Module):
    """`experts` makes one layer's experts. The weights are float32; on a GPU the products are bf16."""

    def __init__(self, experts: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(experts()) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss in predicting each byte from those before it."""
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits = self.head(self.blocks(self.embedding(batch[:, :-1]) + self.position))
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
