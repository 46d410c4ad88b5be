"""Is the export the model that was trained? Each model here runs a layer at a time from disk, in float32."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nibbletune import runs
from nibbletune.base.frozen import FrozenWeights
from nibbletune.data.chat.format import ChatFormat
from nibbletune.formats.precision import Precision, dtype_name
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.model.adapted import AdaptedModel, move_buffers
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.probe import Probe, divergences

Reader = Callable[[str], Tensor]

_SHARE_OF_EFFECT = 0.01  # An export may miss this much of the fine-tune, measured as KL,
_TIMES_ROUNDING = 4  # and this multiple of what rounding alone does to the base,
_MOST_KL = 0.1  # but never more than this.
_LEAST_AGREEMENT = 0.2  # Below this, a lossy file is broken.
_BETWEEN_DEVICES = 1e-6  # The KL allowed between two that both compute in float32.
_SMALL = 1 << 20  # Weights of a unit that is not worth streaming.
_CHANGED_FILES = "Check that the files of the adapter and of the base are unchanged."


@dataclass
class Distance:
    by_position: Tensor
    top1_agreement: float

    @property
    def kl(self) -> float:
        return float(self.by_position.mean())

    def is_within(self, allowed: float) -> bool:
        return _typical(self.by_position) <= allowed and self.kl <= _MOST_KL

    def figures(self) -> dict[str, float]:
        return {"kl": self.kl, "top1_agreement": self.top1_agreement}

    def __str__(self) -> str:
        return f"KL {self.kl:.2g}, top-1 agreement {self.top1_agreement:.1%}"


class Verifier:
    def __init__(self, adapter: SavedAdapter, trained: FrozenWeights, chat: ChatFormat, device: torch.device) -> None:
        """`trained` holds the base as training did."""
        self.adapter, self.trained, self.device = adapter, trained, device
        self._has_base_checksum = bool(adapter.record and adapter.record.base_checksum)
        if (adapter.folder / runs.PROBE).is_file():
            self.probe = Probe.load(adapter.folder / runs.PROBE)
        else:
            console.notice("this adapter has no record of its outputs, so it is run unmerged for the comparison.")
            if not self._has_base_checksum:
                console.notice("nor has it a checksum of its base, so damage to the base would go unseen.")
            with self._unmerged(torch.float32) as model:
                self.probe = Probe.take(model, chat, device)
        self._effects = divergences(self.probe.trained, self.probe.untuned)
        self.effect = float(self._effects.mean())

    def measure(self, export: FrozenWeights, reader: Reader | None = None) -> Distance:
        """`reader` stands in for the export's own files."""
        model = AdaptedModel(export)
        with _streaming(model, export.units, reader or partial(export.read, device=self.device), self.device):
            return self._distance(model)

    def measure_on_base(self, reader: Reader) -> Distance:
        """Of a model with the base's own shapes."""
        model = AdaptedModel(FrozenWeights(self.trained.source.dequantized(), Precision()))
        with _streaming(model, self.trained.units, reader, self.device):
            return self._distance(model)

    @torch.no_grad()
    def are_greedy(self, export: FrozenWeights, answers: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[bool]:
        """For each prompt's ids and its answer's, whether the export would write that answer. It takes one pass."""
        if not answers:
            return []
        rows = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in answers]
        input_ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)  # No token sees what follows it.
        places = [range(len(prompt) - 1, len(row)) for (prompt, _), row in zip(answers, rows, strict=True)]
        kept = sorted(set().union(*places))
        model = AdaptedModel(export)
        with _streaming(model, export.units, partial(export.read, device=self.device), self.device):
            logits = model.module(input_ids, use_cache=False, logits_to_keep=input_ids.new_tensor(kept)).logits
        likeliest = [dict(zip(kept, row, strict=True)) for row in logits.argmax(2).tolist()]
        return [
            [chosen[place] for place in own] == list(answer)
            for (_, answer), own, chosen in zip(answers, places, likeliest, strict=True)
        ]

    def verify_merge(self, merged: FrozenWeights, dtype: torch.dtype, unrounded: Reader, is_faithful: bool) -> Distance:
        """Measure the merged model, and fail unless it is the trained one or is meant to be another."""
        distance = self.measure(merged)
        if is_faithful:
            self.judge(merged, distance, dtype, unrounded)
        else:
            self.judge_unmerged()
        return distance

    def judge(self, export: FrozenWeights, distance: Distance, dtype: torch.dtype, unrounded: Reader) -> None:
        """`unrounded` gives the merged tensors as they were before they were cast to `dtype`."""
        if self._is_close(distance):
            return
        allowed, wider = self._allowed(dtype), " --dtype float32 keeps it." if dtype != torch.float32 else ""
        if distance.is_within(allowed):
            if distance.kl > self.effect / 2:
                console.notice(
                    f"on the built-in texts, this fine-tune is no larger than {dtype_name(dtype)}'s rounding.{wider}"
                )
            return
        if wider and self.measure(export, unrounded).is_within(allowed):
            cause = f"The merge is right, but {dtype_name(dtype)} rounds too much of the update away.{wider}"
            raise self._failure(distance, cause)
        raise self._failure(distance, _CHANGED_FILES)

    def judge_unmerged(self) -> None:
        """For an export that is another model on purpose: at least the adapter and its base are the trained ones."""
        with self._unmerged(torch.float32) as model:
            self.judge_unrounded(self._distance(model))

    def judge_unrounded(self, distance: Distance) -> None:
        if not (self._is_close(distance) or distance.is_within(self._allowed(torch.float32))):
            raise self._failure(distance, _CHANGED_FILES)

    def judge_gguf(self, name: str, distance: Distance, is_lossy: bool) -> None:
        """A lossy file may be far from the trained model, as long as it is still a model."""
        is_a_model = math.isfinite(distance.kl) and distance.top1_agreement >= _LEAST_AGREEMENT
        if not (is_a_model if is_lossy else distance.kl <= _MOST_KL):
            raise Failure(
                f"{name} is not the trained model: {distance}. Nothing was exported. Choose a --gguf type with more "
                "bits. --verify False exports it anyway."
            )

    def _distance(self, model: AdaptedModel) -> Distance:
        log_probabilities, agreement = self.probe.measure(model.module, self.device)
        return Distance(divergences(self.probe.trained, log_probabilities), agreement)

    def _is_close(self, distance: Distance) -> bool:
        return distance.kl <= min(_SHARE_OF_EFFECT * self.effect, _MOST_KL)

    def _allowed(self, dtype: torch.dtype) -> float:
        return _SHARE_OF_EFFECT * _typical(self._effects) + _TIMES_ROUNDING * self._rounding(dtype)

    def _failure(self, distance: Distance, cause: str) -> Failure:
        return Failure(
            f"the merged model is not the trained one: {distance}, where the fine-tune is KL {self.effect:.2g}"
            f" from its base. Nothing was exported. {cause} --verify False exports it anyway."
        )

    def _rounding(self, dtype: torch.dtype) -> float:
        """What rounding alone does to the base: training's own, and that of weights in `dtype`.

        It is the distance from the outputs that training recorded. A change to the base would count as rounding there,
        so it is capped by what rounding does to the base as it is now.
        """
        rounded, compute_type = self._untuned(dtype), self.trained.precision.dtype
        as_trained = rounded if compute_type == torch.float32 else self._untuned(dtype, compute_type)
        exact = rounded if dtype == torch.float32 else self._untuned(torch.float32)
        # A GPU rounds in more places than that, which only a base that is proved intact may claim.
        slack = _TIMES_ROUNDING if self._has_base_checksum else 1
        ceiling = slack * _typical(divergences(exact, as_trained)) + _BETWEEN_DEVICES
        return min(_typical(divergences(self.probe.untuned, rounded)), ceiling)

    def _untuned(self, weight_type: torch.dtype, compute_type: torch.dtype = torch.float32) -> Tensor:
        """Outputs are rounded to `compute_type`, since most CPUs are far too slow at computing in it."""

        def rounded(module: nn.Module, inputs: object, output: object) -> object:
            if isinstance(output, Tensor) and output.is_floating_point():
                return output.to(compute_type).to(output.dtype)
            return output

        with self._unmerged(weight_type) as model, model.peft.disable_adapter():
            for module in model.module.modules():
                module.register_forward_hook(rounded)
            return self.probe.measure(model.module, self.device)[0]

    @contextmanager
    def _unmerged(self, rounded_to: torch.dtype) -> Iterator[AdaptedModel]:
        """The adapter in PEFT's own layers, on the weights that it was trained against."""
        device = self.device
        model = self.adapter.load_without_base(self.trained.source.dequantized(), Precision(), device)
        with _streaming(model, self.trained.units, lambda name: self.trained.read(name, device).to(rounded_to), device):
            yield model


@contextmanager
def _streaming(model: AdaptedModel, units: dict[str, list[str]], read: Reader, device: torch.device) -> Iterator[None]:
    """The model holds a unit's frozen tensors only while that unit runs, unless it is small."""

    def fill(names: list[str], *_: object) -> None:
        for name in names:
            tensor = read(name)
            tensor = tensor.to(device, torch.float32 if tensor.is_floating_point() else None)
            model.slots[name].set(tensor if name in model.anatomy.buffers else nn.Parameter(tensor, False))

    def release(names: list[str], *_: object) -> None:
        for name in set(names) - model.anatomy.buffers:
            model.slots[name].set(nn.Parameter(model.slots[name].get().to("meta"), False))

    move_buffers(model.module, device)
    if model.anatomy.stacks:  # The makers' own loop, and no kernel that a card may lack for float32.
        model.module.set_experts_implementation("eager")
    for owner in (module for module in model.module.modules() if isinstance(module, PreTrainedModel)):
        # It takes its first parameter's device and type for its own, even while that one is let go.
        owner.register_parameter("anchor", nn.Parameter(torch.empty(0, device=device), False))
    with ExitStack() as hooks, bars.phase("Measuring"):
        for unit, names in units.items():
            if unit not in model.anatomy.layers and sum(model.anatomy.shapes[name].numel() for name in names) < _SMALL:
                fill(names)  # Some are read without being run.
                continue
            hooks.enter_context(model.module.get_submodule(unit).register_forward_pre_hook(partial(fill, names)))
            hooks.enter_context(model.module.get_submodule(unit).register_forward_hook(partial(release, names)))
        yield


def _typical(by_position: Tensor) -> float:
    """The mean without the worst tenth. In a mixture, rounding sends a few tokens to other experts."""
    return float(by_position.sort().values[: len(by_position) * 9 // 10].mean())
