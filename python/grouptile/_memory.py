"""Makes sure that a tensor's address and strides lead to its values, before a kernel follows them."""

from __future__ import annotations

import torch
from torch import Tensor


def require_dense(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else "sparse" if "sparse" in str(tensor.layout) else "an MKL-DNN tensor"
        raise TypeError(f"`{name}` is {kind}; expected an ordinary dense tensor")


def require_storage(name: str, tensor: Tensor) -> None:
    """Refuses what PyTorch's own copies could not read either. A subclass that sees operators answers for itself."""
    require_dense(name, tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):  # it has handed itself on
            address_of(name, tensor)
    elif torch._C._has_storage(tensor):
        _require_size(name, tensor)


def _require_size(name: str, tensor: Tensor) -> None:
    if (held := tensor.untyped_storage().nbytes()) < (needed := _extent(tensor)):
        raise ValueError(f"`{name}` needs {needed} bytes, but its storage has {held}; it was freed or resized")


def _extent(tensor: Tensor) -> int:
    """The bytes from the start of the storage to the end of the last element."""
    if not (count := tensor.numel()):
        return 0
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (int(tensor.storage_offset()) + count) * tensor.itemsize


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zero tensors, which have no memory, or a view that is yet to be negated."""
    return tensor._is_zerotensor() or tensor.is_neg()


def resolved(tensor: Tensor) -> Tensor:
    """The same values, in memory. The caller must hold the result for as long as it uses the address."""
    return tensor.clone() if is_lazy(tensor) else tensor


def require_writable(name: str, tensor: Tensor) -> None:
    require_storage(name, tensor)
    if tensor._is_zerotensor():
        raise ValueError(f"`{name}` is one of autograd's zero tensors, which cannot be written; clone it first")


def address_of(name: str, tensor: Tensor) -> int:
    """The address of the first element. Nothing else may give the native library the address of an argument."""
    require_dense(name, tensor)
    address = tensor.data_ptr()
    _require_size(name, tensor)
    # A wrapper's storage has a size but a null pointer.
    if tensor.is_neg() or (address == tensor.storage_offset() * tensor.itemsize and tensor.numel()):
        raise TypeError(f"`{name}` does not hold its values in memory of its own; expected an ordinary dense tensor")
    return address


def is_addressable(value: object) -> bool:
    """False for a tensor that `address_of` refuses."""
    try:
        if isinstance(value, Tensor):
            address_of("", value)
    except (TypeError, ValueError):
        return False
    return True
