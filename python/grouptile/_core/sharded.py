"""DTensors that are sharded by expert."""

from __future__ import annotations

from typing import Any, TypeVar, cast

_Value = TypeVar("_Value")


def local(name: str, value: _Value) -> _Value:
    """This rank's experts of a DTensor, through which it gets a DTensor gradient. Anything else stays as it is."""
    if not hasattr(value, "placements"):
        return value
    sharded: Any = value
    for at, placement in enumerate(sharded.placements):
        if not placement.is_shard(0) and sharded.device_mesh.size(at) > 1:
            raise ValueError(
                f"`{name}` is a DTensor with the placement {placement!r}; expected Shard(dim=0), which is by expert. "
                "Pass its `to_local()`, with the `grad_placements` that fit your parallelism"
            )
    return cast(_Value, sharded.to_local())
