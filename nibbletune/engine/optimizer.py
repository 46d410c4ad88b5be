"""The update: the gradient's sum over the ranks, clipping, AdamW's step, and AdamW's state."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import bitsandbytes
import torch
from torch import Tensor, nn

from nibbletune.config.options import TrainingOptions
from nibbletune.distributed.watchdog import SIGNALS
from nibbletune.distributed.world import World
from nibbletune.engine.step_buffer import StepBuffer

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
    """AdamW on the adapter, with float16's loss scale. Its `buffer` holds the gradient while a step adds it up."""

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
        self.metrics = metrics
        # The flags travel with the gradient, so that the ranks need no further collective to agree on them.
        flags = [_OUT_OF_MEMORY, *(signal.name for signal in SIGNALS)]
        self.buffer = StepBuffer(parameters.values(), ["loss", *metrics, *flags])
        self.adamw = _adamw(parameters, options)
        self.scaler = torch.amp.GradScaler(world.device.type, init_scale=2.0**14, enabled=fp16)
        self.scaler.scale(torch.zeros(1, device=world.device))  # It sets itself up at a loss, and a rank may have none.
        self._last_update: Any = None  # A CUDA event.

    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch's loss, and its gradient, to the step's."""
        self.scaler.scale(loss).backward()
        self.buffer.add_to_totals({"loss": loss})

    def all_reduce_gradient(self, out_of_memory: bool, stop_signal: int) -> Reduction:
        """Sum the gradient, the loss and the metrics over the ranks. The arguments are this rank's news for them."""
        if out_of_memory:
            self.buffer.add_to_totals({_OUT_OF_MEMORY: 1})
        self.buffer.add_to_totals({signal.name: 1 for signal in SIGNALS if signal == stop_signal})
        self.buffer.all_reduce(self.world)
        self.scaler.unscale_(self.adamw)
        grad_norm, totals = self.buffer.read()
        self.scaler.update()

        has_overflowed = math.isfinite(totals["loss"]) and not math.isfinite(grad_norm)
        return Reduction(
            figures={"loss": totals["loss"], "grad_norm": grad_norm} | {name: totals[name] for name in self.metrics},
            out_of_memory=bool(totals[_OUT_OF_MEMORY]),
            needs_lower_loss_scale=has_overflowed and self.scaler.is_enabled() and self.scaler.get_scale() >= 1,
            stop_signal=next((signal for signal in SIGNALS if totals[signal.name]), 0),
        )

    def update(self, learning_rate: float, grad_norm: float) -> None:
        """Clip the gradient, and take AdamW's step."""
        if 0 < self.options.max_grad_norm < grad_norm:
            self.buffer.scale_gradient(self.options.max_grad_norm / (grad_norm + 1e-6))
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
        del self.buffer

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
