"""Two ways to measure how far the fast path's loss and gradient are from the stock path's.

In half precision, rounding alone moves a deep model's gradient by a tenth or more, which hides real faults. So the
model is compared whole, and then layer by layer, where rounding does not compound and each tensor can be judged.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.engine.policy import Policy
from nibbletune.formats.layers import dense_weight
from nibbletune.io import console
from nibbletune.io.errors import UsageError, blaming_the_model
from nibbletune.kernels.fast_path import Optimization
from nibbletune.model import adapters
from nibbletune.model.adapters import NAME

Figures = dict[str, Tensor]  # The loss and gradients, under their names for people.

_LOSS, _GRADIENT = "loss", "gradient"
_LOSS_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_TIMES_NOISE = 4
_ALL_AT_ONCE = 2**20
_SHORT_WINDOW = 16
_ADAPTER_STRENGTH = 0.5  # The norm of a layer's update over that of its weight.


class WholeModel:
    """The model as it is about to be trained."""

    gradient_tolerances = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}  # noqa: RUF012

    def __init__(self, policy: Policy, groups: list[Group]) -> None:
        self.policy, self.groups, self.dtype = policy, groups, policy.model.precision.dtype
        for loss_scale in (1.0, 2.0**-8):
            self.loss_scale = loss_scale
            with policy.fast_path.using(()), blaming_the_model(f"{policy.model.source.name} does not run on text"):
                self.stock = self._measure()
            if all(figure.isfinite().all() for figure in self.stock.values()):
                return
        raise UsageError(
            f"{policy.model.source.name} gives no finite loss and gradient in {self.dtype}."
            " Try --bf16 or float32 (--bf16 False --fp16 False), and check that its weights are whole."
        )

    def errors(self) -> dict[str, float]:
        """The relative errors of the parts that are now on."""
        return {
            name: float((figure - self.stock[name]).norm() / self.stock[name].norm().clamp(min=1e-30))
            for name, figure in self._measure().items()
        }

    def fault(self, errors: dict[str, float], on_any_rank: Callable[[bool], bool]) -> str | None:
        """The first error that rounding cannot explain. Measuring the noise takes passes, so it takes all ranks."""
        limits = dict.fromkeys(errors, self.gradient_tolerances[self.dtype]) | {_LOSS: _LOSS_TOLERANCES[self.dtype]}
        suspects = [name for name, error in errors.items() if not error <= limits[name]]  # NaN is no error's equal.
        if not on_any_rank(bool(suspects)):
            return None
        noise = self.noise
        wrong = [name for name in suspects if not errors[name] <= _TIMES_NOISE * noise[name]]
        if not on_any_rank(bool(wrong)):
            return None
        if not wrong:
            return "it failed on another rank"
        return f"its {wrong[0]} is {errors[wrong[0]]:.1e} from the stock path's"

    @cached_property
    def noise(self) -> dict[str, float]:
        """How far the stock path is from itself when its input moves by a rounding error. On Pythia that is far."""
        generator = torch.Generator().manual_seed(0)

        def nudge(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            factors = 1 + torch.finfo(self.dtype).eps * torch.randn(output.shape, generator=generator)
            return output * factors.to(output)

        with self.policy.fast_path.using(()), self.policy.module.get_input_embeddings().register_forward_hook(nudge):
            tries = [self.errors() for _ in range(3)]
        if all(errors.get(_GRADIENT, 0) > 0.5 for errors in tries):
            console.notice(f"rounding swamps this model's gradient in {self.dtype}. Try --bf16 False --fp16 False.")
        return {name: max(errors[name] for errors in tries) for name in self.stock}

    def _measure(self) -> Figures:
        loss, gradients = self._backward(adapters.parameters(self.policy.module))
        with torch.no_grad():  # Kernels may take another way here, as in evaluation.
            evaluated = sum(-self.policy.logprobs(batch).values.sum().item() for batch in self._batches())
        return {_LOSS: torch.tensor([loss, evaluated]), _GRADIENT: torch.cat(list(gradients.values()))}

    def _batches(self) -> list[Batch]:
        at_most = (
            None if Optimization.PACKING in self.policy.fast_path.enabled else 1
        )  # The stock path's logits are large.
        return self.policy.batches(self.groups, _ALL_AT_ONCE, at_most)

    def _backward(self, parameters: dict[str, Any]) -> tuple[float, Figures]:
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        total = 0.0
        try:
            for batch in self._batches():
                loss = -self.policy.logprobs(batch).values.sum()
                (loss * self.loss_scale).backward()
                total += loss.item()
            return total, {name: parameter.grad.flatten().cpu() for name, parameter in parameters.items()}
        finally:
            self.policy.module.zero_grad()


class LayerByLayer(WholeModel):
    """Every layer gets the first one's input, and the head gets the mean of their outputs.

    The adapter is made strong enough to be missed, and any window short enough to hide something.
    """

    gradient_tolerances = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}  # noqa: RUF012

    def __init__(self, policy: Policy, groups: list[Group]) -> None:
        self._layers = policy.model.layers
        self._strong: dict[Tensor, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        # Zeros that are added to the layers' inputs, to show the gradient there in any layout of the tokens.
        width = policy.model.anatomy.hidden_size
        self._offsets = torch.zeros(len(self._layers), width, device=policy.device, requires_grad=True)
        super().__init__(policy, groups)

    def _measure(self) -> Figures:
        # A bias's true gradient may be zero, and has no relative error.
        factors = {key: p for key, p in adapters.parameters(self.policy.module).items() if ".lora_" in key}
        watched = {f"gradient for {key.removeprefix(adapters.KEY_PREFIX)}": p for key, p in factors.items()}
        with _short_windows(self.policy.module), self._side_by_side():
            loss, gradients = self._backward({"gradient at the layers' inputs": self._offsets} | watched)
        return {_LOSS: torch.tensor(loss)} | gradients

    @contextmanager
    def _side_by_side(self) -> Iterator[None]:
        inputs: dict[int, Tensor] = {}

        def enter(index: int, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            self._strengthen(layer)
            hidden = inputs[index] = arguments[0]
            offset = self._offsets[index].to(hidden) if hidden.shape[-1] == self._offsets.shape[1] else 0
            # FSDP tells that a layer's backward pass has ended by the gradient of its true input.
            return (inputs[0].to(hidden.device) + offset + 0 * hidden, *arguments[1:])

        def leave(index: int, layer: nn.Module, arguments: object, output: Any) -> Any:
            own = output if isinstance(output, Tensor) else output[0]
            mean = (inputs[index] * index + own) / (index + 1)
            return mean if isinstance(output, Tensor) else (mean, *output[1:])

        with ExitStack() as undo:
            for index, layer in enumerate(self._layers):
                undo.enter_context(layer.register_forward_pre_hook(partial(enter, index)))
                undo.enter_context(layer.register_forward_hook(partial(leave, index)))
                for up in map(_up, _adapted(layer)):
                    undo.callback(setattr, up, "data", up.data)
            yield

    @torch.no_grad()
    def _strengthen(self, layer: nn.Module) -> None:
        """Called as a layer starts, when FSDP has gathered its weights."""
        for adapted in _adapted(layer):
            if (up := _up(adapted)) not in self._strong:
                down, random = adapted.lora_A[NAME].weight, torch.randn(up.shape, generator=self._generator)
                update = adapted.scaling[NAME] * down.norm() * len(up) ** 0.5
                if group := adapters.qalora_group(adapted):
                    update *= down.shape[1] / group**0.5
                size = _ADAPTER_STRENGTH * _frozen_norm(adapted) / update
                self._strong[up] = random.to(up.device) * size.nan_to_num(posinf=0)
            up.data = self._strong[up]


def _adapted(layer: nn.Module) -> list[Any]:
    return [adapted for adapted in adapters.lora_layers(layer) if NAME in adapted.lora_B]


def _frozen_norm(adapted: Any) -> Tensor:
    if not isinstance(adapted, adapters.ParamWrapper):
        return dense_weight(adapted.base_layer).norm(dtype=torch.float32)
    experts = adapted.get_base_layer().runner
    projection = experts.up if experts.up.lora is adapted else experts.down
    return projection.weights(0, 1).norm(dtype=torch.float32) * experts.count**0.5


def _up(adapted: Any) -> Tensor:
    return adapted.lora_B[NAME].weight


@contextmanager
def _short_windows(model: nn.Module) -> Iterator[None]:
    """A real window is thousands of tokens, and the stock path could not take a text that long."""
    with ExitStack() as undo:
        for module in model.modules():
            for owner in (module, getattr(module, "config", None)):
                for name in ("sliding_window", "attention_chunk_size"):
                    if isinstance(size := getattr(owner, name, None), int) and size > _SHORT_WINDOW:
                        undo.callback(setattr, owner, name, size)
                        setattr(owner, name, _SHORT_WINDOW)
        yield
