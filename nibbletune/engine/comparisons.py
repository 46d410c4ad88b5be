"""Ways to measure how far the fast path's loss and gradient are from those of transformers' own code.

In half precision, rounding alone moves a deep model's gradient by a tenth or more, which hides real faults. So the
model is compared whole, and then layer by layer, where rounding does not compound and each tensor can be judged.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.engine.policy import Policy
from nibbletune.formats.layers import dense_weight
from nibbletune.io import console
from nibbletune.io.errors import UsageError, blaming_the_model
from nibbletune.kernels.fast_path import Optimization
from nibbletune.kernels.outputs import main_output
from nibbletune.model import adapters
from nibbletune.model.adapters import NAME

Figures = dict[str, Tensor]  # The loss and gradients, under their names for people.

FAILED_ELSEWHERE = "it failed on another rank"
_LOSS = "loss"
_GRADIENT = "gradient"
_LOSS_SCALES = (1.0, 2.0**-8)  # The first that gives a finite gradient is used.
_LOSS_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_TIMES_NOISE = 4  # An error beyond its tolerance still passes within this multiple of the noise.
_NOISE_TRIES = 3
_SWAMPING_NOISE = 0.5
_ALL_AT_ONCE = 2**20  # A token budget.
_UNPACKED_BUDGET = 144  # Without the fast path, the logits are large.
_SHORT_WINDOW = 16
_ADAPTER_STRENGTH = 0.5  # The norm of a layer's update over that of its weight.


class Comparison(ABC):
    """Some figures of the model, against a reference. Making one measures that, without the fast path."""

    gradient_tolerances: ClassVar[dict[torch.dtype, float]]

    def __init__(self, policy: Policy, groups: list[Group]) -> None:
        self.policy = policy
        self.groups = groups
        self.dtype = policy.model.precision.dtype
        self.is_swamped = False  # By rounding, as far as that has been measured.
        for loss_scale in _LOSS_SCALES:
            self.loss_scale = loss_scale
            with policy.fast_path.using(()), blaming_the_model(f"{policy.model.source.name} does not run on text"):
                self.reference = self._measure()
            if all(figure.isfinite().all() for figure in self.reference.values()):
                return
        raise UsageError(
            f"{policy.model.source.name} gives no finite loss and gradient in {self.dtype}."
            " Try --bf16 or float32 (--bf16 False --fp16 False), and check that its weights are whole."
        )

    def errors(self) -> dict[str, float]:
        """Each figure's relative error, with the optimizations that are on."""
        return {name: _relative_error(figure, self.reference[name]) for name, figure in self._measure().items()}

    def fault(self, errors: dict[str, float], on_any_rank: Callable[[bool], bool]) -> str | None:
        """The first error that rounding cannot explain. Measuring the noise runs the model, so it takes all ranks."""
        # With "not <=", an error that is NaN fails.
        suspects = [name for name, error in errors.items() if not error <= self._tolerance(name)]
        if not on_any_rank(bool(suspects)):
            return None
        noise = self.noise
        wrong = [name for name in suspects if not errors[name] <= _TIMES_NOISE * noise[name]]
        if not on_any_rank(bool(wrong)):
            return None
        if not wrong:
            return FAILED_ELSEWHERE
        return f"its {wrong[0]} is {errors[wrong[0]]:.1e} from transformers' own"

    @cached_property
    def noise(self) -> dict[str, float]:
        """How far the reference is from itself when its input moves by a rounding error. On Pythia that is far."""
        generator = torch.Generator().manual_seed(0)

        def nudge(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            factors = 1 + torch.finfo(self.dtype).eps * torch.randn(output.shape, generator=generator)
            return output * factors.to(output)

        with self.policy.fast_path.using(()), self.policy.module.get_input_embeddings().register_forward_hook(nudge):
            tries = [self.errors() for _ in range(_NOISE_TRIES)]
        self.is_swamped = all(errors.get(_GRADIENT, 0) > _SWAMPING_NOISE for errors in tries)
        if self.is_swamped:
            console.notice(f"rounding swamps this model's gradient in {self.dtype}. Try --bf16 False --fp16 False.")
        return {name: max(errors[name] for errors in tries) for name in self.reference}

    def _tolerance(self, name: str) -> float:
        tolerances = _LOSS_TOLERANCES if name == _LOSS else self.gradient_tolerances
        return tolerances[self.dtype]

    @abstractmethod
    def _measure(self) -> Figures:
        """Run the model with the optimizations that are on."""

    def _batches(self) -> list[Batch]:
        """One pack, if possible. Otherwise the two longest examples, which need no padding, may share a batch."""
        if Optimization.PACKING in self.policy.fast_path.enabled:
            return self.policy.batches(self.groups, _ALL_AT_ONCE)
        return self.policy.batches(self.groups, _UNPACKED_BUDGET, at_most=2)

    def _backward(self, parameters: dict[str, Any]) -> tuple[float, Figures]:
        """The loss, and the gradients of these parameters."""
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


class WholeModel(Comparison):
    """Compares the model as it is about to be trained."""

    gradient_tolerances = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}  # noqa: RUF012

    def _measure(self) -> Figures:
        loss, gradients = self._backward(adapters.parameters(self.policy.module))
        evaluated = self._loss_without_gradient() if self.policy.fast_path.enabled else loss
        return {_LOSS: torch.tensor([loss, evaluated]), _GRADIENT: torch.cat(list(gradients.values()))}

    @torch.no_grad()
    def _loss_without_gradient(self) -> float:
        """Our kernels may take another way here, as in evaluation."""
        return sum(-self.policy.logprobs(batch).values.sum().item() for batch in self._batches())


class ForwardOnly(Comparison):
    """Compares each label's log-probability, for a model that has no adapter and is not trained."""

    @torch.no_grad()
    def _measure(self) -> Figures:
        batches = self._batches()
        with _short_windows(self.policy.module):
            logprobs = torch.cat([self.policy.logprobs(batch).values.cpu() for batch in batches])
        group_of_label = np.concatenate([batch.group_of_label for batch in batches])
        return {_LOSS: logprobs[group_of_label.argsort(kind="stable")]}


class LayerByLayer(Comparison):
    """Compares the layers side by side: each gets the first one's input, and the head gets the mean of their outputs.

    The adapter is made strong enough to be missed, and any window short enough to hide something.
    """

    gradient_tolerances = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}  # noqa: RUF012

    def __init__(self, policy: Policy, groups: list[Group]) -> None:
        self._layers = policy.model.layers
        self._strong: dict[Tensor, Tensor] = {}  # The values that stand in for each B.
        self._generator = torch.Generator().manual_seed(0)
        # Zeros that are added to the layers' inputs, to show the gradient there in any layout of the tokens.
        width = policy.model.anatomy.hidden_size
        self._offsets = torch.zeros(len(self._layers), width, device=policy.device, requires_grad=True)
        super().__init__(policy, groups)

    def _measure(self) -> Figures:
        watched = {"gradient at the layers' inputs": self._offsets}
        for key, parameter in adapters.parameters(self.policy.module).items():
            if ".lora_" in key:  # A bias's true gradient may be zero, and has no relative error.
                watched[f"gradient for {key.removeprefix(adapters.KEY_PREFIX)}"] = parameter
        with _short_windows(self.policy.module), self._side_by_side():
            loss, gradients = self._backward(watched)
        return {_LOSS: torch.tensor(loss)} | gradients

    @contextmanager
    def _side_by_side(self) -> Iterator[None]:
        inputs: dict[int, Tensor] = {}

        def enter(index: int, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            self._strengthen(layer)
            hidden = arguments[0]
            inputs[index] = hidden  # The mean of the outputs before it.
            offset = self._offsets[index].to(hidden) if hidden.shape[-1] == self._offsets.shape[1] else 0
            # FSDP tells that a layer's backward pass has ended by the gradient of its true input.
            return (inputs[0].to(hidden.device) + offset + 0 * hidden, *arguments[1:])

        def leave(index: int, layer: nn.Module, arguments: object, output: Any) -> Any:
            mean = (inputs[index] * index + main_output(output)) / (index + 1)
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
        """Give a layer's adapters their strong B. Called as the layer starts, when FSDP has gathered its weights."""
        for adapted in _adapted(layer):
            up = _up(adapted)
            if up not in self._strong:
                self._strong[up] = self._strong_up(adapted)
            up.data = self._strong[up]

    def _strong_up(self, adapted: Any) -> Tensor:
        """A random B, scaled so that the update has `_ADAPTER_STRENGTH`."""
        down = adapted.lora_A[NAME].weight
        up = _up(adapted)
        random = torch.randn(up.shape, generator=self._generator)
        update_norm = adapted.scaling[NAME] * down.norm() * len(up) ** 0.5
        group = adapters.qalora_group(adapted)
        if group:
            update_norm *= down.shape[1] / group**0.5
        scale = _ADAPTER_STRENGTH * _frozen_norm(adapted) / update_norm
        return random.to(up.device) * scale.nan_to_num(posinf=0)


def _relative_error(figure: Tensor, reference: Tensor) -> float:
    return float((figure - reference).norm() / reference.norm().clamp(min=1e-30))


def _adapted(layer: nn.Module) -> list[Any]:
    return [adapted for adapted in adapters.lora_layers(layer) if NAME in adapted.lora_B]


def _frozen_norm(adapted: Any) -> Tensor:
    """The norm of an adapted weight. For a stack of experts, it is estimated from the first."""
    if not isinstance(adapted, adapters.ParamWrapper):
        return dense_weight(adapted.base_layer).norm(dtype=torch.float32)
    experts = adapted.get_base_layer().runner
    projection = experts.up if experts.up.lora is adapted else experts.down
    return projection.weights(0, 1).norm(dtype=torch.float32) * experts.count**0.5


def _up(adapted: Any) -> Tensor:
    return adapted.lora_B[NAME].weight


@contextmanager
def _short_windows(model: nn.Module) -> Iterator[None]:
    """Shorten the attention windows. A real one is thousands of tokens, too long a text for the reference."""
    with ExitStack() as undo:
        for module in model.modules():
            for owner in (module, getattr(module, "config", None)):
                for name in ("sliding_window", "attention_chunk_size"):
                    size = getattr(owner, name, None)
                    if isinstance(size, int) and size > _SHORT_WINDOW:
                        undo.callback(setattr, owner, name, size)
                        setattr(owner, name, _SHORT_WINDOW)
        yield
