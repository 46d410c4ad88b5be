"""The update: one flat gradient, its reduction, unscaling, clipping, the schedule, and the optimizer's state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import bitsandbytes
import torch
import transformers
from torch import Tensor, nn

from nibbletune.options import TrainOptions
from nibbletune.train.world import World

_NOTES = 4  # Numbers that ride along with the gradient, so that a step needs one reduction and one wait for the GPU.


class Reduced(NamedTuple):
    grad_norm: float
    loss: float
    flags: list[bool]  # Whether any rank raised each.


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], options: TrainOptions, world: World, fp16: bool) -> None:
        self.parameters, self.options, self.world = parameters, options, world
        self.gradients: list[Tensor] = []
        for device in dict.fromkeys(parameter.device for parameter in parameters.values()):
            members = [parameter for parameter in parameters.values() if parameter.device == device]
            sizes = [parameter.numel() for parameter in members]
            self.gradients.append(torch.zeros(sum(sizes) + _NOTES, device=device))
            for parameter, gradient in zip(members, self.gradients[-1][:-_NOTES].split(sizes), strict=True):
                parameter.grad = gradient.view_as(parameter)
        self._updated: Any = None
        self.inner = _adamw(parameters, options)
        self.scaler = torch.amp.GradScaler(world.device.type, init_scale=2.0**14, enabled=fp16)
        self.scaler.scale(self.gradients[0][:1])  # It sets itself up at the first loss, and a rank may have none.

    def zero(self) -> None:
        for gradient in self.gradients:
            gradient.zero_()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        self.gradients[0][-_NOTES] += loss.detach().to(self.gradients[0].device)

    def reduce(self, flags: list[bool]) -> Reduced:
        notes = self.gradients[0][-_NOTES:]
        notes[1:].copy_(torch.tensor(flags), non_blocking=True)
        self.world.add_up(self.gradients[0])  # A job with several ranks has one device in each.
        self.scaler.unscale_(self.inner)
        norm = torch.stack([gradient[:-_NOTES].norm().to(notes.device) for gradient in self.gradients]).norm()
        grad_norm, loss, *raised = torch.cat([norm[None], notes]).tolist()
        self.scaler.update()
        return Reduced(grad_norm, loss, [count > 0 for count in raised])

    def can_scale_down(self) -> bool:
        return self.scaler.is_enabled() and self.scaler.get_scale() >= 1

    def update(self, learning_rate: float, grad_norm: float) -> None:
        if 0 < self.options.max_grad_norm < grad_norm:
            for gradient in self.gradients:
                gradient.mul_(self.options.max_grad_norm / (grad_norm + 1e-6))
        for group in self.inner.param_groups:
            group["lr"] = learning_rate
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
        self.gradients.clear()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{key}/{name}": torch.as_tensor(value).to("cpu", copy=name.startswith("qmap"))  # Those are shared.
            for key, parameter in self.parameters.items()
            for name, value in self.inner.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        places = {
            p: (group, g, i) for g, group in enumerate(self.inner.param_groups) for i, p in enumerate(group["params"])
        }
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            parameter = self.parameters[key]
            state = self.inner.state[parameter]
            if isinstance(self.inner, torch.optim.AdamW):
                state[name] = value.to(parameter.device, copy=True)
                continue
            if not state:  # Let bitsandbytes allocate, so that paged state stays paged.
                group, group_index, index = places[parameter]
                self.inner.init_state(group, parameter, group_index, index)
            state[name] = state[name].copy_(value) if isinstance(state[name], Tensor) else value.item()


def _adamw(parameters: dict[str, nn.Parameter], options: TrainOptions) -> Any:
    # Decay would pull biases, DoRA's magnitudes and embedding rows towards zero, which is not where they start.
    decays = {key: ".lora_A." in key or ".lora_B." in key for key in parameters}
    groups = [
        {"params": members, "weight_decay": options.weight_decay * decayed}
        for decayed in (True, False)
        if (members := [parameter for key, parameter in parameters.items() if decays[key] == decayed])
    ]
    settings: dict[str, Any] = {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_epsilon}
    if options.optim == "adamw":
        return torch.optim.AdamW(groups, options.learning_rate, fused=True, **settings)
    kind = {"adamw_8bit": "AdamW8bit", "paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw_32bit": "PagedAdamW32bit"}
    return getattr(bitsandbytes.optim, kind[options.optim])(groups, options.learning_rate, **settings)


class Schedule:
    """transformers' schedules, one step further on, so that no step has a rate of zero."""

    def __init__(self, options: TrainOptions, total: int, warmup: int) -> None:
        self.peak = options.learning_rate
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=self.peak)
        name = "constant_with_warmup" if options.lr_scheduler_type == "constant" else options.lr_scheduler_type
        self._factor = transformers.get_scheduler(name, stand_in, warmup + 1, total + 1).lr_lambdas[0]

    def __call__(self, step: int) -> float:
        return self.peak * self._factor(step)
