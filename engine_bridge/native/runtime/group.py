"""The torch.distributed group of lockstep replicas. Only integer tensors cross it, never pickle."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

from engine_bridge.protocol.errors import Unavailable
from engine_bridge.protocol.server import is_loopback

# Long enough for the slowest replica to download its model. The API server sees faults far sooner.
_TIMEOUT = timedelta(hours=2)


def _loopback_interface() -> str:
    return next(
        str(name)
        for name, addresses in psutil.net_if_addrs().items()
        if any(is_loopback(address.address) for address in addresses)
    )


class Group:
    """gloo on CPUs, NCCL on GPUs. `rendezvous` is a file:// or tcp:// address."""

    def __init__(self, rendezvous: str, rank: int, size: int, device: str) -> None:
        address = urlsplit(rendezvous)
        if address.scheme == "file" or is_loopback(address.hostname or ""):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, _loopback_interface())
        on_gpu = device.startswith("cuda")
        self._device = torch.device(device if on_gpu else "cpu")
        # On the model's stream, an exchange would wait for the step that async scheduling has in
        # flight.
        self._stream = torch.Stream(self._device) if on_gpu else None
        self._size = size
        try:
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                init_method=rendezvous,
                rank=rank,
                world_size=size,
                timeout=_TIMEOUT,
                device_id=self._device if on_gpu else None,
            )
        except RuntimeError as error:
            raise Unavailable(f"the lockstep replicas could not meet: {error}") from None

    def gather(self, row: Sequence[int]) -> list[list[int]]:
        stream: AbstractContextManager[object] = self._stream or nullcontext()
        try:
            with stream:
                mine = torch.tensor(row, dtype=torch.int64, device=self._device)
                rows = mine.new_empty(self._size, len(row))
                dist.all_gather(list(rows), mine)
                return rows.tolist()
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise Unavailable(f"it lost contact with another replica ({cause})") from None
