"""Device selection and collective operations, for a single process or for those that torchrun starts."""

from __future__ import annotations

import logging
import os
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, distributed

from edgeyolo_core.common.errors import UserError

# The other ranks wait while rank 0 computes the metrics of a large validation split.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=1)
_MAX_WORKER_COUNT = 12


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. With a `world_size` of 1, the collective operations do not communicate."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that writes files and reports progress."""
        return self.rank == 0

    @property
    def default_worker_count(self) -> int:
        """The number of data loader workers for which this process has CPU cores."""
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return max(1, min(_MAX_WORKER_COUNT, len(os.sched_getaffinity(0)) // local_world_size - 1))

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all processes in place, and return it."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return the picklable `value` of every process, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the values that they have on rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)


@contextmanager
def init_process_group(requested_device: str) -> Iterator[DistributedContext]:
    """Select the device and, under torchrun, join the process group until the context exits.

    Args:
        requested_device: `cpu`, `cuda`, or `auto` for CUDA if it is available.

    Raises:
        UserError: There is no CUDA device for this process's local rank.
    """
    device = _select_device(requested_device)
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if world_size == 1:
        yield DistributedContext(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)
    # Every rank would log the same messages, so the others log only errors from this package.
    package_logger = logging.getLogger("edgeyolo_core")
    original_level = package_logger.level
    try:
        context = DistributedContext(device, distributed.get_rank(), world_size)
        if not context.is_main_process:
            package_logger.setLevel(logging.ERROR)
        yield context
    finally:
        package_logger.setLevel(original_level)
        distributed.destroy_process_group()


def _select_device(requested_device: str) -> torch.device:
    if requested_device == "cpu" or (requested_device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Training needs {local_rank + 1} CUDA GPU(s), but torch {torch.__version__} detects "
            f"{torch.cuda.device_count()}. Install torch with CUDA, start fewer processes, or set device=cpu."
        )
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    return device
