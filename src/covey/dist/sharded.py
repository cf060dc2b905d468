"""Tensors that FSDP2 or tensor parallelism has spread over processes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_spread(tensor: Tensor) -> bool:
    """Tell whether this is a `DTensor`, without importing that class, which takes a while."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this process's part of a tensor, sharing its memory."""
    with torch.no_grad():
        part: Tensor = tensor.to_local() if is_spread(tensor) else tensor
    return part


def laid_out_like(gradient: Any, parameter: Any) -> Tensor:
    """A `DTensor`'s gradient may come replicated, or as partial sums, where it is sharded."""
    if is_spread(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    aligned: Tensor = gradient
    return aligned


def whole(tensor: Any) -> Tensor:
    """Gather a tensor from the processes that have its parts."""
    full: Tensor = tensor.full_tensor() if is_spread(tensor) else tensor
    return full.detach()


def sharded_beyond(tensor: Any, ranks: Collection[int]) -> bool:
    """Tell whether some part of a tensor lives outside these ranks of the world."""
    if not is_spread(tensor):
        return False
    groups = (
        tensor.device_mesh.get_group(dimension)
        for dimension, placement in enumerate(tensor.placements)
        if not placement.is_replicate()
    )
    return any(not set(dist.get_process_group_ranks(group)) <= set(ranks) for group in groups)
