"""Checking that the export is the model that was trained.

Training records its model's outputs on a few built-in texts: the probe. The export runs on the same texts, and its KL
divergence from those outputs must be small beside that of the base. Each model here runs a layer at a time from disk,
in float32.
"""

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
from nibbletune.export.job import ExportJob
from nibbletune.formats.precision import Precision, dtype_name
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.model.adapted import AdaptedModel, move_buffers
from nibbletune.model.probe import Probe, divergences

Reader = Callable[[str], Tensor]  # Returns a model's tensor by its name.

NOTHING_EXPORTED = "Nothing was exported. --verify False exports it anyway."

_SHARE_OF_FINE_TUNE = 0.01  # An export may miss this much of the fine-tune, measured as KL,
_TIMES_ROUNDING = 4  # and this multiple of what rounding alone does to the base,
_MOST_KL = 0.1  # but never more than this.
_LEAST_AGREEMENT = 0.2  # Below this, a lossy file is broken.
_KL_BETWEEN_DEVICES = 1e-6  # What two devices may differ by, though both compute in float32.
_FEWEST_STREAMED_WEIGHTS = 1 << 20  # A unit with fewer weights than this is not worth streaming.
_CHECK_THE_FILES = "Check that the files of the adapter and of the base are unchanged."
_TRY_FLOAT32 = "Export with --dtype float32 to keep the fine-tune."


@dataclass
class Distance:
    """How far a model's outputs on the built-in texts are from the trained model's."""

    kl_by_position: Tensor
    top1_agreement: float

    @property
    def kl(self) -> float:
        return float(self.kl_by_position.mean())

    def is_within(self, tolerance: float) -> bool:
        return _trimmed_mean(self.kl_by_position) <= tolerance and self.kl <= _MOST_KL

    def figures(self) -> dict[str, float]:
        return {"kl": self.kl, "top1_agreement": self.top1_agreement}

    def __str__(self) -> str:
        return f"KL {self.kl:.2g}, top-1 agreement {self.top1_agreement:.1%}"


class Verifier:
    """Measures models against the trained one, and fails the export if they are too far from it."""

    def __init__(self, job: ExportJob) -> None:
        self.job = job
        self.device = job.device
        self.trained_weights = job.trained_weights
        run = job.adapter.record
        self._has_base_checksum = bool(run and run.base_checksum)
        self.probe = self._load_or_take_probe()
        self._fine_tune_kl_by_position = divergences(self.probe.trained, self.probe.untuned)
        self.fine_tune_kl = float(self._fine_tune_kl_by_position.mean())  # How far training moved the model.

    def measure(self, export: FrozenWeights, reader: Reader | None = None) -> Distance:
        """The distance of an export. With `reader`, its tensors come from there and not from its own files."""
        model = AdaptedModel(export)
        read = reader or partial(export.read, device=self.device)
        with _streaming(model, export.units, read, self.device):
            return self._distance(model)

    def measure_on_base(self, reader: Reader) -> Distance:
        """The distance of a model that has the base's shapes and `reader`'s tensors."""
        model = AdaptedModel(FrozenWeights(self.trained_weights.source.dequantized(), Precision()))
        with _streaming(model, self.trained_weights.units, reader, self.device):
            return self._distance(model)

    @torch.no_grad()
    def are_greedy(self, export: FrozenWeights, answers: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[bool]:
        """For each prompt's ids and its answer's, whether the export would write that answer. They run as one batch."""
        if not answers:
            return []
        rows = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in answers]
        # The padding needs no mask, since no token sees what follows it.
        input_ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        answer_positions = [range(len(prompt) - 1, len(prompt) - 1 + len(answer)) for prompt, answer in answers]
        kept = sorted(set().union(*answer_positions))

        model = AdaptedModel(export)
        with _streaming(model, export.units, partial(export.read, device=self.device), self.device):
            logits = model.module(input_ids, use_cache=False, logits_to_keep=input_ids.new_tensor(kept)).logits

        verdicts = []
        for (_, answer), positions, likeliest in zip(answers, answer_positions, logits.argmax(2).tolist(), strict=True):
            likeliest_at = dict(zip(kept, likeliest, strict=True))
            verdicts.append([likeliest_at[position] for position in positions] == list(answer))
        return verdicts

    def verify_merge(self, merged: FrozenWeights, unrounded: Reader) -> Distance:
        """Measure the merged model, and fail unless it is the trained one or is meant to be another.

        `unrounded` gives the merged tensors as they were before they were cast to the export's type.
        """
        distance = self.measure(merged)
        if self.job.is_faithful:
            self._judge_merge(merged, distance, unrounded)
        else:  # The export is another model on purpose. At least the adapter and its base must be the trained ones.
            with self._unmerged(torch.float32) as model:
                self.judge_unrounded(self._distance(model))
        return distance

    def judge_unrounded(self, distance: Distance) -> None:
        """Fail if a model whose weights were never rounded is not the trained one."""
        if not (self._is_negligible(distance) or distance.is_within(self._tolerance(torch.float32))):
            raise self._failure(distance, _CHECK_THE_FILES)

    def judge_gguf(self, name: str, distance: Distance, is_lossy: bool) -> None:
        """Fail if a GGUF file is broken. A lossy one may be far from the trained model, as long as it still works."""
        if is_lossy:
            is_acceptable = math.isfinite(distance.kl) and distance.top1_agreement >= _LEAST_AGREEMENT
        else:
            is_acceptable = distance.kl <= _MOST_KL
        if not is_acceptable:
            raise Failure(
                f"{name} is not the trained model: {distance}. Choose a --gguf type with more bits. {NOTHING_EXPORTED}"
            )

    def _load_or_take_probe(self) -> Probe:
        path = self.job.adapter.folder / runs.PROBE
        if path.is_file():
            return Probe.load(path)
        console.notice("this adapter has no recorded outputs, so the export is compared with the adapter run unmerged.")
        if not self._has_base_checksum:
            console.notice("this adapter has no checksum of its base either, so the check cannot find a damaged base.")
        with self._unmerged(torch.float32) as model:
            return Probe.take(model, self.job.chat, self.device)

    def _judge_merge(self, merged: FrozenWeights, distance: Distance, unrounded: Reader) -> None:
        """Fail if the merged model is too far from the trained one, and say whether rounding is to blame."""
        if self._is_negligible(distance):
            return
        dtype = self.job.dtype
        is_rounded = dtype != torch.float32
        tolerance = self._tolerance(dtype)
        if distance.is_within(tolerance):
            if distance.kl > self.fine_tune_kl / 2:
                advice = f" {_TRY_FLOAT32}" if is_rounded else ""
                console.notice(
                    f"this fine-tune is so small that rounding to {dtype_name(dtype)} hides much of it on the "
                    f"built-in texts.{advice}"
                )
            return
        if is_rounded and self.measure(merged, unrounded).is_within(tolerance):
            cause = f"The merge is right, but {dtype_name(dtype)} rounds too much of the update away."
            raise self._failure(distance, f"{cause} {_TRY_FLOAT32}")
        raise self._failure(distance, _CHECK_THE_FILES)

    def _failure(self, distance: Distance, advice: str) -> Failure:
        return Failure(
            f"the merged model is not the trained one: {distance}. For scale, the trained model is "
            f"KL {self.fine_tune_kl:.2g} from its base. {advice} {NOTHING_EXPORTED}"
        )

    def _distance(self, model: AdaptedModel) -> Distance:
        log_probabilities, agreement = self.probe.measure(model.module, self.device)
        return Distance(divergences(self.probe.trained, log_probabilities), agreement)

    def _is_negligible(self, distance: Distance) -> bool:
        """Whether it passes with no allowance for rounding, which takes more runs of the base to work out."""
        return distance.kl <= min(_SHARE_OF_FINE_TUNE * self.fine_tune_kl, _MOST_KL)

    def _tolerance(self, dtype: torch.dtype) -> float:
        """The KL that an export in `dtype` may be from the trained model."""
        fine_tune_kl = _trimmed_mean(self._fine_tune_kl_by_position)
        return _SHARE_OF_FINE_TUNE * fine_tune_kl + _TIMES_ROUNDING * self._rounding_kl(dtype)

    def _rounding_kl(self, dtype: torch.dtype) -> float:
        """The KL that rounding alone causes in the base: of training's arithmetic, and of weights in `dtype`."""
        # Training recorded the base's outputs too. Run the base again with rounded weights, and see how far it is off.
        rounded = self._base_outputs(dtype)
        observed_kl = _trimmed_mean(divergences(self.probe.untuned, rounded))

        # A base that has changed since training is off as well, and must not raise its own tolerance by that.
        # So cap the figure with one that needs no record: the same base, run with rounding and without.
        compute_type = self.trained_weights.precision.dtype
        as_trained = rounded if compute_type == torch.float32 else self._base_outputs(dtype, compute_type)
        exact = rounded if dtype == torch.float32 else self._base_outputs(torch.float32)
        simulated_kl = _trimmed_mean(divergences(exact, as_trained))

        # A GPU rounds in more places than we simulate. Allow for that only if a checksum proves the base intact.
        slack = _TIMES_ROUNDING if self._has_base_checksum else 1
        return min(observed_kl, slack * simulated_kl + _KL_BETWEEN_DEVICES)

    def _base_outputs(self, weight_type: torch.dtype, compute_type: torch.dtype = torch.float32) -> Tensor:
        """The log-probabilities of the base without the adapter.

        Most CPUs are far too slow at computing in `compute_type`, so each module's output is rounded to it instead.
        """

        def round_output(module: nn.Module, inputs: object, output: object) -> object:
            if isinstance(output, Tensor) and output.is_floating_point():
                return output.to(compute_type).to(output.dtype)
            return output

        with self._unmerged(weight_type) as model, model.peft.disable_adapter():
            for module in model.module.modules():
                module.register_forward_hook(round_output)
            log_probabilities, _ = self.probe.measure(model.module, self.device)
            return log_probabilities

    @contextmanager
    def _unmerged(self, weight_type: torch.dtype) -> Iterator[AdaptedModel]:
        """The adapter in PEFT's own layers, on the weights that it was trained against, rounded to `weight_type`."""
        weights = self.trained_weights

        def read(name: str) -> Tensor:
            return weights.read(name, self.device).to(weight_type)

        model = self.job.adapter.load_without_base(weights.source.dequantized(), Precision(), self.device)
        with _streaming(model, weights.units, read, self.device):
            yield model


@contextmanager
def _streaming(model: AdaptedModel, units: dict[str, list[str]], read: Reader, device: torch.device) -> Iterator[None]:
    """Let the model run from disk: it holds a unit's frozen tensors only while that unit runs, unless it is small."""
    anatomy = model.anatomy

    def load(names: list[str], *_: object) -> None:
        for name in names:
            tensor = read(name)
            tensor = tensor.to(device, torch.float32 if tensor.is_floating_point() else None)
            model.slots[name].set(tensor if name in anatomy.buffers else _frozen(tensor))

    def release(names: list[str], *_: object) -> None:
        for name in set(names) - anatomy.buffers:
            slot = model.slots[name]
            slot.set(_frozen(slot.get().to("meta")))

    move_buffers(model.module, device)
    if anatomy.stacks:  # transformers' own loop over the experts needs no kernel that a card may lack for float32.
        model.module.set_experts_implementation("eager")
    for module in model.module.modules():
        if isinstance(module, PreTrainedModel):
            # It reports its first parameter's device and type as its own, even while that parameter is released.
            module.register_parameter("anchor", _frozen(torch.empty(0, device=device)))

    with ExitStack() as hooks, bars.phase("Measuring"):
        for unit, names in units.items():
            is_small = (
                unit not in anatomy.layers
                and sum(anatomy.shapes[name].numel() for name in names) < _FEWEST_STREAMED_WEIGHTS
            )
            if is_small:
                load(names)  # The model reads some such units' tensors without running them, so no hook would fire.
                continue
            module = model.module.get_submodule(unit)
            hooks.enter_context(module.register_forward_pre_hook(partial(load, names)))
            hooks.enter_context(module.register_forward_hook(partial(release, names)))
        yield


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _trimmed_mean(kl_by_position: Tensor) -> float:
    """The mean without the worst tenth. In a mixture, rounding sends a few tokens to other experts."""
    count = len(kl_by_position) * 9 // 10
    return float(kl_by_position.sort().values[:count].mean())
