"""Lets `fully_shard` take a block whose learnable inputs are float32 beside 16-bit weights.

FSDP2 wants one type in each group of parameters, shards no parameter without a dimension, and has no public hook for
either. All that grouptile knows of its private parts is in this file.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

# `fully_shard` looks for an attribute with this prefix on each module before it reads the module's parameters,
_BEFORE_SHARDING = "__composable_api_"
# and sets this one when it has put them in a group.
_AFTER_SHARDING = "_is_fsdp_managed_module"


class OwnDtype(torch.nn.Module):
    """A module that becomes an FSDP group of its own if its parameters differ in type from those around it."""

    _has_own_group = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_BEFORE_SHARDING):
            for parameter in self.parameters():
                if not parameter.ndim:
                    parameter.data, parameter.grad = parameter.data.view(1), None
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == _AFTER_SHARDING and (group := _group_of(self)) is not None:
            if self in group.modules:
                self._has_own_group = True
            elif len({each.sharded_param.dtype for each in group.fsdp_params}) > 1:
                self._leave_fsdp_group()

    def _leave_fsdp_group(self) -> None:
        """Moves the parameters, which are already sharded, to a new group on the same mesh."""
        if self._has_own_group or not hasattr(self, _AFTER_SHARDING) or (outer := _group_of(self)) is None:
            return
        from torch.distributed.fsdp import fully_shard

        ours = [each for each in outer.fsdp_params if each._module_info.module is self]
        outer.fsdp_params = [each for each in outer.fsdp_params if each not in ours]
        # `fully_shard` makes a group only for a parameter that is not yet sharded.
        sharded = set(self.parameters())
        self._parameters["placeholder "] = Parameter(torch.empty(1, device="meta"))
        fully_shard(self, mesh=outer.mesh_info.mesh, offload_policy=outer.offload_policy, ignored_params=sharded)
        inner = _group_of(self)
        inner.fsdp_params[0]._post_load_hook_handle.remove()
        inner.fsdp_params = ours
        del self._parameters["placeholder "]


def _group_of(module: torch.nn.Module) -> Any:
    """The FSDP2 group that has the module's parameters, or `None`."""
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping

    for owner in reversed(list(_module_state_mapping)):
        group = getattr(_get_module_state(owner), "_fsdp_param_group", None)
        if group is not None and any(each._module_info.module is module for each in group.fsdp_params):
            return group
    return None


def placed_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """`whole`, which every rank has, sharded as `parameter` is."""
    if not hasattr(parameter, "placements") or hasattr(whole, "placements"):
        return whole
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    return distribute_tensor(whole.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None)
