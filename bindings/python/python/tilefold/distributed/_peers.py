"""A process group, as a transport."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

# Not every build of PyTorch has the class.
Group: TypeAlias = "dist.ProcessGroup | None"


class Peers:
    """This process among those of a group, or of the default one."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.world = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("`group`: found one that this process is not in, expected one of its own")

    def devices(self) -> list[str]:
        """The kinds of device whose tensors the group can send."""
        backends = str(dist.get_backend_config(self.group)).split(",")
        # Gloo has collectives for other devices, but sends only host memory.
        return [pair.split(":")[0] for pair in backends if pair == "cpu:gloo" or not pair.endswith(":gloo")]

    def device(self, tensor: object) -> torch.device:
        """Where to talk about a tensor: on its own device, if the group reaches that."""
        kinds = self.devices()
        return tensor.device if isinstance(tensor, Tensor) and tensor.device.type in kinds else torch.device(kinds[0])

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        parts = own.new_empty((self.world, *own.shape))
        with self.answering():
            dist.all_gather(list(parts), own.contiguous(), group=self.group)
        return parts

    def gather_bytes(self, device: torch.device, own: bytes) -> bytes:
        parts, found = self.gather(_wrap(bytearray(own)).to(device)), bytearray(self.world * len(own))
        _wrap(found).copy_(parts.flatten())
        return bytes(found)

    def start(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> "list[dist.Work]":
        """Starts them as one batch, so that none waits for another."""
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages
        ]
        with self.answering():
            return dist.batch_isend_irecv(operations)

    def wait(self, works: "Sequence[dist.Work]") -> None:
        with self.answering():
            for work in works:
                work.wait()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(f"Rank {self.rank} lost a peer, or got no answer in time: {error}") from error


def _wrap(memory: bytearray) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
