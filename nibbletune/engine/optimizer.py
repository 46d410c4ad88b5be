"""The update: one flat gradient, its sum over the ranks, clipping, AdamW's step, and AdamW's state."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import bitsandbytes
import torch
from torch import Tensor, nn

from nibbletune.config.options import TrainingOptions
from nibbletune.distributed.watchdog import SIGNALS
from nibbletune.distributed.world import World

_OUT_OF_MEMORY = "out of memory"
_BITSANDBYTES_CLASSES = {
    "adamw_8bit": "AdamW8bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
}


class Reduction(NamedTuple):
    """What all ranks know once they have summed a step's gradient."""

    figures: dict[str, float]  # `loss`, `grad_norm` and the objective's metrics.
    out_of_memory: bool  # On any rank.
    needs_lower_loss_scale: bool  # float16 overflowed, and the scale has been lowered for another try.
    stop_signal: int  # One that any rank has had, or 0.


class Optimizer:
    """AdamW on gradients that are all views of one buffer for each device.

    The step's loss, its metrics and a few flags lie at the end of that buffer, so that a step needs one all-reduce and
    waits for the GPU once.
    """

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        options: TrainingOptions,
        world: World,
        fp16: bool,
        metrics: Sequence[str],
    ) -> None:
        self.parameters = parameters
        self.options = options
        self.world = world
        self._figure_names = ["loss", *metrics]
        names = [*self._figure_names, _OUT_OF_MEMORY, *(signal.name for signal in SIGNALS)]
        devices = dict.fromkeys(parameter.device for parameter in parameters.values())
        self._buffers = [self._allocate_gradients(device, spare=len(names)) for device in devices]
        self._sums = dict(zip(names, self._buffers[0][-len(names) :], strict=True))
        self._last_update: Any = None  # A CUDA event.
        self.adamw = _adamw(parameters, options)
        self.scaler = torch.amp.GradScaler(world.device.type, init_scale=2.0**14, enabled=fp16)
        self.scaler.scale(self._buffers[0][:1])  # It sets itself up at the first loss, and a rank may have none.

    def _allocate_gradients(self, device: torch.device, spare: int) -> Tensor:
        parameters = [parameter for parameter in self.parameters.values() if parameter.device == device]
        sizes = [parameter.numel() for parameter in parameters]
        buffer = torch.zeros(sum(sizes) + spare, device=device)
        for parameter, gradient in zip(parameters, buffer[:-spare].split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        return buffer

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()

    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch's loss, and its gradient, to the step's."""
        self.scaler.scale(loss).backward()
        self.add({"loss": loss})

    def add(self, figures: Mapping[str, Tensor | float]) -> None:
        for name, value in figures.items():
            total = self._sums[name]
            total.add_(value.detach().to(total.device) if isinstance(value, Tensor) else value)

    def reduce(self, out_of_memory: bool, stop_signal: int) -> Reduction:
        """Sum the gradient and the figures over the ranks, and tell them this rank's news."""
        if out_of_memory:
            self.add({_OUT_OF_MEMORY: 1})
        self.add({signal.name: 1 for signal in SIGNALS if signal == stop_signal})

        spare = len(self._sums)
        summed = self.world.all_reduce(self._buffers[0])[-spare:]  # A job with several ranks has one device in each.
        self.scaler.unscale_(self.adamw)
        norm = torch.stack([buffer[:-spare].norm().to(summed.device) for buffer in self._buffers]).norm()
        grad_norm, *values = torch.cat([norm[None], summed]).tolist()
        self.scaler.update()

        sums = dict(zip(self._sums, values, strict=True))
        has_overflowed = math.isfinite(sums["loss"]) and not math.isfinite(grad_norm)
        return Reduction(
            figures={"loss": sums["loss"], "grad_norm": grad_norm} | {name: sums[name] for name in self._figure_names},
            out_of_memory=bool(sums[_OUT_OF_MEMORY]),
            needs_lower_loss_scale=has_overflowed and self.scaler.is_enabled() and self.scaler.get_scale() >= 1,
            stop_signal=next((signal for signal in SIGNALS if sums[signal.name]), 0),
        )

    def update(self, learning_rate: float, grad_norm: float) -> None:
        """Clip the gradient, and take AdamW's step."""
        if 0 < self.options.max_grad_norm < grad_norm:
            for buffer in self._buffers:
                buffer.mul_(self.options.max_grad_norm / (grad_norm + 1e-6))
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        self.adamw.step()
        if self.world.device.type == "cuda":
            self._last_update = torch.cuda.current_stream(self.world.device).record_event()

    def readable(self) -> AbstractContextManager[Any]:
        """A stream on which to copy the last update's results. The main one may wait on a collective for ever."""
        if self._last_update is None:
            return nullcontext()
        stream = torch.cuda.Stream(self.world.device)
        stream.wait_event(self._last_update)
        return torch.cuda.stream(stream)

    def release(self) -> None:
        """Free the gradient and AdamW's state."""
        self.adamw.state.clear()
        self.adamw.zero_grad()
        self._buffers.clear()
        self._sums.clear()

    def state(self) -> dict[str, Tensor]:
        """AdamW's state in host memory, under the names PARAMETER/STATISTIC."""
        return {
            f"{key}/{name}": torch.as_tensor(value).to("cpu", copy=name.startswith("qmap"))  # Those are shared.
            for key, parameter in self.parameters.items()
            for name, value in self.adamw.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        places = {
            parameter: (group, parameter, group_index, index)
            for group_index, group in enumerate(self.adamw.param_groups)
            for index, parameter in enumerate(group["params"])
        }
        for full_name, value in tensors.items():
            key, name = full_name.split("/")
            parameter = self.parameters[key]
            state = self.adamw.state[parameter]
            if isinstance(self.adamw, torch.optim.AdamW):
                state[name] = value.to(parameter.device, copy=True)
                continue
            if not state:  # Let bitsandbytes allocate, so that paged state stays paged.
                self.adamw.init_state(*places[parameter])
            state[name] = state[name].copy_(value) if isinstance(state[name], Tensor) else value.item()


def _adamw(parameters: dict[str, nn.Parameter], options: TrainingOptions) -> Any:
    factors = []
    token_rows = []
    others = []
    for key, parameter in parameters.items():
        if ".lora_A." in key or ".lora_B." in key:
            factors.append(parameter)
        elif "trainable_tokens" in key:
            token_rows.append(parameter)
        else:
            others.append(parameter)
    # Decay would pull biases, DoRA's magnitudes and embedding rows towards zero, which is not where they start.
    groups: list[dict[str, Any]] = [
        {"params": factors, "weight_decay": options.weight_decay, "lr_scale": 1.0},
        {"params": token_rows, "weight_decay": 0.0, "lr_scale": options.embedding_lr_scale},
        {"params": others, "weight_decay": 0.0, "lr_scale": 1.0},
    ]
    groups = [group for group in groups if group["params"]]
    settings: dict[str, Any] = {"betas": (options.adam_beta1, options.adam_beta2), "eps": options.adam_epsilon}
    if options.optim == "adamw":
        return torch.optim.AdamW(groups, options.learning_rate, fused=True, **settings)
    return getattr(bitsandbytes.optim, _BITSANDBYTES_CLASSES[options.optim])(groups, options.learning_rate, **settings)
