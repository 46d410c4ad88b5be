"""Before step 1, the fast path is compared with the stock path on the real model and device.

A part that disagrees or raises is turned off. That is how an architecture or a GPU that we never saw stays correct.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from nibbletune import console
from nibbletune.data.examples import Example
from nibbletune.errors import UsageError, brief
from nibbletune.model import adapters
from nibbletune.model.scorer import NEED_PACKING, Part, Scorer

TEXT = (
    "A small boat left the harbour at dawn, and by noon it had passed the last of the islands. The crew ate bread "
    "and cheese, mended two nets, and watched the weather turn. When the rain came they were already on their way "
    "home, with enough fish to pay for the fuel and a little more."
)
# Relative errors that rounding alone can explain: in the loss, and in the gradient.
_TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.float16: (5e-3, 5e-2), torch.bfloat16: (2e-2, 2e-1)}
_TIMES_NOISE = 4
_ALL_AT_ONCE = 2**20


def choose_parts(
    scorer: Scorer, text_ids: list[int], on_any_rank: Callable[[bool], bool], recover: Callable[[], None]
) -> None:
    """Turn on every part that passes on every rank. `recover` cleans up after a pass that raised."""
    examples = _examples(text_ids)
    with _live_adapter(scorer.model):
        reference = _Reference(scorer, examples)

        def fault_of(parts: Collection[Part]) -> str | None:
            errors, fault = (0.0, 0.0), None
            try:
                scorer.use(parts)
                errors = reference.errors()
                fault = _leak(scorer, examples) if Part.PACKING in parts else None
            except Exception as error:  # Whatever an unknown model raises, the answer is to do without the part.
                fault = brief(error)
                recover()
            if on_any_rank(fault is not None):
                return fault or "it failed on another rank"
            limits = _TOLERANCES[scorer.lazy.precision.dtype]
            if on_any_rank(_exceeds(errors, limits)):
                with_noise = [max(limit, _TIMES_NOISE * x) for limit, x in zip(limits, reference.noise, strict=True)]
                if on_any_rank(_exceeds(errors, with_noise)):
                    return f"its loss is {errors[0]:.1e} from the stock path's, and its gradient {errors[1]:.1e}"
            return None

        scorer.verify_transform = True
        candidates = parts = scorer.candidates()
        if fault_of(candidates):
            parts = []
            for part in candidates:
                if part in NEED_PACKING and Part.PACKING not in parts:
                    continue
                if fault := fault_of([*parts, part]):
                    console.notice(f"the fast path runs without {part} on this model: {fault.rstrip('.')}.")
                else:
                    parts.append(part)
        scorer.verify_transform = False
    scorer.use(parts)


def _exceeds(errors: Sequence[float], limits: Sequence[float]) -> bool:
    return not all(error <= limit for error, limit in zip(errors, limits, strict=True))  # NaN exceeds any limit.


class _Reference:
    def __init__(self, scorer: Scorer, examples: list[Example]) -> None:
        self.scorer, self.examples = scorer, examples
        scorer.use(())
        for self.scale in (1.0, 2.0**-8):
            self.loss, self.gradient = self._measure()
            if self.gradient.isfinite().all():
                break
        else:
            raise UsageError(
                f"{scorer.lazy.base.name} gives no finite loss and gradient in {scorer.lazy.precision.dtype}."
                " Try --bf16 or float32 (--bf16 False --fp16 False), and check that its weights are whole."
            )

    @cached_property
    def noise(self) -> tuple[float, float]:
        """How far the stock path is from itself when its input moves by a rounding error. On Pythia that is far."""
        generator, dtype = torch.Generator().manual_seed(0), self.scorer.lazy.precision.dtype

        def nudge(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return output * (1 + torch.finfo(dtype).eps * torch.randn(output.shape, generator=generator)).to(output)

        with self.scorer.using(()), self.scorer.model.get_input_embeddings().register_forward_hook(nudge):
            losses, gradients = zip(*(self.errors() for _ in range(3)), strict=True)
        if min(gradients) > 0.5:
            console.notice(f"rounding swamps this model's gradient in {dtype}. Try --bf16 False --fp16 False.")
        return max(losses), max(gradients)

    def errors(self) -> tuple[float, float]:
        """The relative errors in the loss and the gradient of the parts that are now on."""
        loss, gradient = self._measure()
        difference = gradient.sub_(self.gradient).norm() / self.gradient.norm().clamp(min=1e-30)
        return abs(loss / self.loss - 1), float(difference)

    def _measure(self) -> tuple[float, Tensor]:
        parameters, total = list(adapters.parameters(self.scorer.model).values()), 0.0
        self.scorer.model.zero_grad()
        for batch in self.scorer.batches(self.examples, _ALL_AT_ONCE):
            loss = self.scorer.losses(batch)[0].sum()
            (loss * self.scale).backward()
            total += loss.item()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        self.scorer.model.zero_grad()
        return total, torch.cat([gradient.flatten().cpu() for gradient in gradients])


def _examples(text_ids: list[int]) -> list[Example]:
    """Two with a prefix in common, part of it trained, and one that stands apart."""
    ids = np.resize(np.array(text_ids, np.int32), 48)
    sequences = ids[:22], np.concatenate([ids[:10], ids[26:34]]), ids[34:]
    return [Example(sequence, np.arange(len(sequence)) >= 6) for sequence in sequences]


def _leak(scorer: Scorer, examples: list[Example]) -> str | None:
    """The last example's loss must have a gradient of exactly zero at the tokens of the others, in any precision."""
    (batch,) = scorer.batches(examples, _ALL_AT_ONCE)
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        losses = scorer.losses(batch)[0]
    losses[torch.from_numpy(batch.example_of_label == batch.example_of_label[-1])].mean().mul(2.0**-4).backward()
    assert batch.reach is not None and embedded[0].grad is not None
    foreign = torch.from_numpy(batch.reach <= batch.starts[-1])
    return "packed examples would see each other" if embedded[0].grad[0].cpu()[foreign].any() else None


@contextmanager
def _live_adapter(model: nn.Module) -> Iterator[None]:
    """A new adapter's B is zero, which would hide half of its gradient. Give it values for the check."""
    generator = torch.Generator().manual_seed(0)
    fresh = [p for key, p in adapters.parameters(model).items() if "lora_B" in key and not p.any()]
    for parameter in fresh:
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 1e-3)
    try:
        yield
    finally:
        for parameter in fresh:
            parameter.data.zero_()
        model.zero_grad()
