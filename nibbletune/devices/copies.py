"""Copies between the host and a device that do not make the host wait."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from nibbletune.devices import allocator
from nibbletune.io import console
from nibbletune.io.errors import Failure

FAULTY_COPIES = "This GPU or its driver copies wrongly. Use another machine."
_CHECKED_BYTES = 16 << 20  # At a time.


def on_device_of(like: Tensor, values: np.ndarray | Sequence[int]) -> Tensor:
    """`values` on the device of `like`, without waiting for the GPU."""
    return torch.as_tensor(values).to(like.device, non_blocking=True)


class Copier:
    """Copies beside the computation, on a stream of their own, once the self-check has allowed that."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.overlaps = False
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._can_pin = device.type == "cuda"
        self._input_bytes = 0

    def checked_copy(self, weight: Tensor, pinned: bool = True) -> Tensor:
        """A copy in host memory, compared with the original.

        It is about to be the only one, so the self-check will have nothing to compare it with.
        """
        copy = self._in_host(weight.nbytes, pinned).view(weight.dtype).view(weight.shape)
        copy.copy_(weight.detach())
        for copied, original in zip(_pieces_of_bytes(copy), _pieces_of_bytes(weight), strict=True):
            if not self._comes_back_as(copied, original):
                raise Failure(f"a weight changed on its way to host memory and back. {FAULTY_COPIES}")
        return copy

    def _comes_back_as(self, copy: Tensor, original: Tensor) -> bool:
        return torch.equal(self.to_device(copy), original)

    def host_for_input(self, tensor: Tensor) -> Tensor:
        """Room in host memory for a layer's input, in a block as large as the largest so far.

        torch caches pinned blocks by their power of two, and would keep a set for each length of micro-batch.
        """
        if tensor.nbytes > self._input_bytes:
            self._input_bytes = 1 << (tensor.nbytes - 1).bit_length()
            allocator.return_pinned_memory()
        block = self._in_host(self._input_bytes, pinned=True)
        return block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def _in_host(self, size: int, pinned: bool) -> Tensor:
        if pinned and self._can_pin:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # WSL, for one, pins only a part of its memory.
                console.notice(
                    "this machine pins no more host memory, so further copies to and from the GPU are slower."
                )
                self._can_pin = False
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
        """Start these copies. Call the result before the device's side of one is read, changed or freed."""
        stream = self._stream if self.overlaps else None
        if stream:  # The sources may not be computed yet, and the targets' memory may still be in use.
            stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream) if stream else nullcontext():
            for target, source in zip(targets, sources, strict=True):
                target.data.copy_(source.data, non_blocking=True)
        if not stream:
            return lambda: None
        done = stream.record_event()
        return lambda: torch.cuda.current_stream(self.device).wait_event(done)


def _pieces_of_bytes(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().flatten().view(torch.uint8).split(_CHECKED_BYTES)
