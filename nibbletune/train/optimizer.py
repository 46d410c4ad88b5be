"""The update: one flat gradient, its reduction, unscaling, clipping, the schedule, and the optimizer's state."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import bitsandbytes
import torch
import transformers
from torch import Tensor, nn

from nibbletune.distributed.world import World
from nibbletune.options import TrainingOptions


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        options: TrainingOptions,
        world: World,
        fp16: bool,
        sums: Sequence[str],
    ) -> None:
        """`sums` name numbers that follow the gradient in its buffer, so a step needs one reduction and one wait."""
        self.parameters, self.options, self.world = parameters, options, world
        self._names, self._buffers = ["loss", *sums], list[Tensor]()
        for device in dict.fromkeys(parameter.device for parameter in parameters.values()):
            members = [parameter for parameter in parameters.values() if parameter.device == device]
            sizes = [parameter.numel() for parameter in members]
            self._buffers.append(torch.zeros(sum(sizes) + len(self._names), device=device))
            for parameter, gradient in zip(members, self._buffers[-1][: sum(sizes)].split(sizes), strict=True):
                parameter.grad = gradient.view_as(parameter)
        self._sums = dict(zip(self._names, self._buffers[0][-len(self._names) :], strict=True))
        self._updated: Any = None
        self.inner = _adamw(parameters, options)
        self.scaler = torch.amp.GradScaler(world.device.type, init_scale=2.0**14, enabled=fp16)
        self.scaler.scale(self._buffers[0][:1])  # It sets itself up at the first loss, and a rank may have none.

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        self.add({"loss": loss})

    def add(self, sums: Mapping[str, Tensor | float]) -> None:
        for name, value in sums.items():
            total = self._sums[name]
            total.add_(value.detach().to(total.device) if isinstance(value, Tensor) else value)

    def reduce(self) -> dict[str, float]:
        """Add up the gradient and the sums over the ranks. Returns the sums, and `grad_norm`."""
        count = len(self._names)
        sums = self.world.all_reduce(self._buffers[0])[-count:]  # A job with several ranks has one device in each.
        self.scaler.unscale_(self.inner)
        norm = torch.stack([buffer[:-count].norm().to(sums.device) for buffer in self._buffers]).norm()
        values = torch.cat([norm[None], sums]).tolist()
        self.scaler.update()
        return dict(zip(["grad_norm", *self._names], values, strict=True))

    def can_scale_down(self) -> bool:
        return self.scaler.is_enabled() and self.scaler.get_scale() >= 1

    def update(self, learning_rate: float, grad_norm: float) -> None:
        if 0 < self.options.max_grad_norm < grad_norm:
            for buffer in self._buffers:
                buffer.mul_(self.options.max_grad_norm / (grad_norm + 1e-6))
        for group in self.inner.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        self.inner.step()
        if self.world.device.type == "cuda":
            self._updated = torch.cuda.current_stream(self.world.device).record_event()

    def readable(self) -> AbstractContextManager[Any]:
        """Copy out on a stream of its own. The main one may be waiting on a collective that will never end."""
        if self._updated is None:
            return nullcontext()
        stream = torch.cuda.Stream(self.world.device)
        stream.wait_event(self._updated)
        return torch.cuda.stream(stream)

    def release(self) -> None:
        self.inner.state.clear()
        self.inner.zero_grad()
        self._buffers.clear()
        self._sums.clear()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{key}/{name}": torch.as_tensor(value).to("cpu", copy=name.startswith("qmap"))  # Those are shared.
            for key, parameter in self.parameters.items()
            for name, value in self.inner.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        places = {
            parameter: (group, parameter, group_index, index)
            for group_index, group in enumerate(self.inner.param_groups)
            for index, parameter in enumerate(group["params"])
        }
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            parameter = self.parameters[key]
            state = self.inner.state[parameter]
            if isinstance(self.inner, torch.optim.AdamW):
                state[name] = value.to(parameter.device, copy=True)
                continue
            if not state:  # Let bitsandbytes allocate, so that paged state stays paged.
                self.inner.init_state(*places[parameter])
            state[name] = state[name].copy_(value) if isinstance(state[name], Tensor) else value.item()


def _adamw(parameters: dict[str, nn.Parameter], options: TrainingOptions) -> Any:
    # Decay would pull biases, DoRA's magnitudes and embedding rows towards zero, which is not where they start.
    factors = {key: parameter for key, parameter in parameters.items() if ".lora_A." in key or ".lora_B." in key}
    rows = {key: parameter for key, parameter in parameters.items() if "trainable_tokens" in key}
    others = {key: parameter for key, parameter in parameters.items() if key not in factors and key not in rows}
    kinds = (factors, options.weight_decay, 1.0), (rows, 0.0, options.embedding_lr_scale), (others, 0.0, 1.0)
    groups = [
        {"params": list(members.values()), "weight_decay": decay, "lr_scale": scale}
        for members, decay, scale in kinds
        if members
    ]
    settings: dict[str, Any] = {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_epsilon}
    if options.optim == "adamw":
        return torch.optim.AdamW(groups, options.learning_rate, fused=True, **settings)
    kind = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw_32bit": "PagedAdamW32bit"}
    return getattr(bitsandbytes.optim, kind[options.optim])(groups, options.learning_rate, **settings)


class Schedule:
    """transformers' schedules, one step further on, so that no step has a rate of zero."""

    def __init__(self, options: TrainingOptions, total: int, warmup: int) -> None:
        self.peak = options.learning_rate
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=self.peak)
        name = "constant_with_warmup" if options.lr_scheduler_type == "constant" else options.lr_scheduler_type
        self._factor = transformers.get_scheduler(name, stand_in, warmup + 1, total + 1).lr_lambdas[0]

    def __call__(self, step: int) -> float:
        return self.peak * self._factor(step)
