"""Decides which weights a training pass in block FP8 also saves transposed, for its backward.

That spares the backward a pass over the weights, and holds a byte for each until then. So it is done only where a byte
is little beside what the weight holds anyway.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import UntypedStorage

from .._core import compat
from .._core.tensors import tensors_of
from .layer import Arguments

# The transposes that wait for a backward pass, by the address of their weights.
_waiting: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()


def worth_saving(names: Sequence[str], arguments: Arguments) -> dict[str, int]:
    """Those of these weights that are trained and have no transpose waiting, with their addresses.

    A process group rules out all. FSDP and ZeRO-3 free a gathered weight between the passes, and a tensor does not show
    that it is one. So do hooks on saved tensors, which would discard the transpose or move it to the host.
    """
    if (dist.is_available() and dist.is_initialized()) or compat.has_saved_tensor_hooks():
        return {}
    weights = {name: tensors_of(arguments[name]) for name in names}
    trained = {name: w[0].data_ptr() for name, w in weights.items() if all(each.requires_grad for each in w)}
    return {name: address for name, address in trained.items() if address not in _waiting}


def note_saved(addresses: Mapping[str, int], results: Arguments) -> None:
    """A pass makes no transpose of a weight that `cache_weights` has quantised."""
    for name, address in addresses.items():
        if (transpose := results.get(f"{name}.mT")) is not None:
            _waiting[address] = transpose.parts[0].untyped_storage()
