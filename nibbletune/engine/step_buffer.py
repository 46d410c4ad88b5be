"""The gradient as one flat tensor, so that a step needs one all-reduce and waits for the GPU once."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from nibbletune.distributed.world import World


class StepBuffer:
    """All that a step adds up. Each device has one tensor: its parameters' gradients, and then the named totals."""

    def __init__(self, parameters: Collection[nn.Parameter], total_names: Sequence[str]) -> None:
        """Every parameter's `grad` becomes a view of the buffer, so backward passes add straight into it."""
        self._tensors: list[Tensor] = []
        self._gradients: list[Tensor] = []
        for device in dict.fromkeys(parameter.device for parameter in parameters):
            on_device = [parameter for parameter in parameters if parameter.device == device]
            sizes = [parameter.numel() for parameter in on_device]
            tensor = torch.zeros(sum(sizes) + len(total_names), device=device)
            gradient = tensor[: sum(sizes)]
            for parameter, view in zip(on_device, gradient.split(sizes), strict=True):
                parameter.grad = view.view_as(parameter)
            self._tensors.append(tensor)
            self._gradients.append(gradient)
        self._totals = self._tensors[0][-len(total_names) :]  # Only the first device's are used.
        self._total_of = dict(zip(total_names, self._totals, strict=True))

    def zero(self) -> None:
        for tensor in self._tensors:
            tensor.zero_()

    def add_to_totals(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            total = self._total_of[name]
            total.add_(value.detach().to(total.device) if isinstance(value, Tensor) else value)

    def all_reduce(self, world: World) -> None:
        """Sum the gradient and the totals over the ranks. A job with several ranks has one device in each."""
        world.all_reduce(self._tensors[0])

    def read(self) -> tuple[float, dict[str, float]]:
        """The gradient's norm, and the totals. This is where the host waits for the GPU."""
        norm = torch.stack([gradient.norm().to(self._totals.device) for gradient in self._gradients]).norm()
        grad_norm, *totals = torch.cat([norm[None], self._totals]).tolist()
        return grad_norm, dict(zip(self._total_of, totals, strict=True))

    def scale_gradient(self, factor: float) -> None:
        for gradient in self._gradients:
            gradient.mul_(factor)
