"""Checking that the export is the model that was trained.

Training records its model's outputs on a few built-in texts and a picture: the probe. The export runs on the same, and
its KL divergence from those outputs must be small beside that of the base. Each model here runs a layer at a time from
disk, in float32.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from nibbletune import runs
from nibbletune.base.frozen import FrozenWeights
from nibbletune.engine.probe import Probe, divergences
from nibbletune.export.job import ExportJob
from nibbletune.export.streaming import Reader, StreamedModel
from nibbletune.formats.precision import dtype_name
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.model.adapted import AdaptedModel

NOTHING_EXPORTED = "Nothing was exported. --verify False exports it anyway."

_SHARE_OF_FINE_TUNE = 0.01  # An export may miss this much of the fine-tune, measured as KL,
_TIMES_ROUNDING = 4  # and this multiple of what rounding alone does,
_MOST_KL = 0.1  # but never more than this.
_LEAST_AGREEMENT = 0.2  # Below this, a lossy file is broken.
_KL_BETWEEN_DEVICES = 1e-6  # What two devices may differ by, though both compute in float32.
_CHECK_THE_FILES = "Check that the files of the adapter and of the base are unchanged."
_TRY_FLOAT32 = "Export with --dtype float32 to keep the fine-tune."


@dataclass
class Distance:
    """How far a model's outputs are from the trained model's."""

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
        self._outputs = cache(self._run_unmerged)
        self.probe = self._load_or_take_probe()
        self._fine_tune_kl_by_position = divergences(self.probe.trained, self.probe.untuned)
        self.fine_tune_kl = float(self._fine_tune_kl_by_position.mean())  # How far training moved the model.

    @bars.phase("Measuring")
    def measure(self, streamed: StreamedModel) -> Distance:
        with streamed.running() as model:
            log_probabilities, agreement = self._measure_probe(streamed, model)
        return Distance(divergences(self.probe.trained, log_probabilities), agreement)

    @bars.phase("Measuring")
    def are_greedy(self, streamed: StreamedModel, answers: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[bool]:
        """For each prompt's ids and its answer's, whether the model would write that answer. They run as one batch."""
        if not answers:
            return []
        rows = [torch.tensor([*prompt, *answer[:-1]]) for prompt, answer in answers]
        # The padding needs no mask, since no token sees what follows it.
        input_ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self.device)
        answer_positions = [range(len(prompt) - 1, len(prompt) - 1 + len(answer)) for prompt, answer in answers]
        kept = sorted(set().union(*answer_positions))

        with streamed.running() as model:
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
        distance = self.measure(StreamedModel.of(merged, self.device))
        if self.job.is_faithful:
            self._judge_merge(merged, distance, unrounded)
        else:  # The export is another model on purpose. At least the adapter and its base must be the trained ones.
            self.judge_unrounded(self.measure(StreamedModel.unmerged(self.job)))
        return distance

    def figures(self, distance: Distance) -> dict[str, float]:
        """A file's distance, and the share of the fine-tune that it keeps."""
        kept = max(0.0, 1 - distance.kl / self.fine_tune_kl) if self.fine_tune_kl else 0.0
        return distance.figures() | {"kept": kept}

    def judge_unrounded(self, distance: Distance) -> None:
        """Fail if a model whose weights were never rounded is not the trained one."""
        if self._is_negligible(distance):
            return
        if not distance.is_within(self._tolerance(self._base_rounding_kl(torch.float32))):
            raise self._failure(distance, _CHECK_THE_FILES)

    def judge_file(self, name: str, distance: Distance, is_lossy: bool) -> None:
        """Fail if a server's file is broken. A lossy one may be far from the trained model, if it still works."""
        if is_lossy:
            is_acceptable = math.isfinite(distance.kl) and distance.top1_agreement >= _LEAST_AGREEMENT
        else:
            is_acceptable = distance.kl <= _MOST_KL
        if not is_acceptable:
            raise Failure(
                f"{name} is not the trained model: {distance}. Choose a type with more bits. {NOTHING_EXPORTED}"
            )

    def _measure_probe(self, streamed: StreamedModel, running: AdaptedModel) -> tuple[Tensor, float]:
        gallery = self.job.chat.gallery
        if gallery and self.probe.has_picture:
            gallery.built_in()
        return self.probe.measure(running.module, self.device, streamed.sight(gallery))

    def _load_or_take_probe(self) -> Probe:
        path = self.job.adapter.folder / runs.PROBE
        if path.is_file():
            return Probe.load(path)
        console.notice("this adapter has no recorded outputs, so the export is compared with the adapter run unmerged.")
        if not self._has_base_checksum:
            console.notice("this adapter has no checksum of its base either, so the check cannot find a damaged base.")
        with bars.phase("Measuring"), StreamedModel.unmerged(self.job).running() as model:
            return Probe.take(model, self.job.chat, self.device)

    def _judge_merge(self, merged: FrozenWeights, distance: Distance, unrounded: Reader) -> None:
        """Fail if the merged model is too far from the trained one, and say whether rounding is to blame."""
        if self._is_negligible(distance):
            return
        dtype = self.job.dtype
        is_rounded = dtype != torch.float32
        tolerance = self._tolerance(self._base_rounding_kl(dtype))
        if not distance.is_within(tolerance):
            exact = self.measure(StreamedModel.of(merged, self.device, unrounded)) if is_rounded else distance
            if not exact.is_within(tolerance):
                raise self._failure(distance, _CHECK_THE_FILES)
            # Rounding may move the trained model further than its base, as when training brings two experts near a tie.
            # That counts only now that the adapter has proved whole, since a damaged one could raise its own tolerance.
            if not distance.is_within(self._tolerance(self._simulated_rounding_kl(dtype, with_adapter=True))):
                cause = f"The merge is right, but {dtype_name(dtype)} rounds too much of the update away."
                raise self._failure(distance, f"{cause} {_TRY_FLOAT32}")
        if distance.kl > self.fine_tune_kl / 2:
            advice = f" {_TRY_FLOAT32}" if is_rounded else ""
            console.notice(
                f"this fine-tune is so small that rounding to {dtype_name(dtype)} hides much of it on the "
                f"built-in texts.{advice}"
            )

    def _failure(self, distance: Distance, advice: str) -> Failure:
        return Failure(
            f"the merged model is not the trained one: {distance}. For scale, the trained model is "
            f"KL {self.fine_tune_kl:.2g} from its base. {advice} {NOTHING_EXPORTED}"
        )

    def _is_negligible(self, distance: Distance) -> bool:
        """Whether it passes with no allowance for rounding, which takes more runs of the base to work out."""
        return distance.kl <= min(_SHARE_OF_FINE_TUNE * self.fine_tune_kl, _MOST_KL)

    def _tolerance(self, rounding_kl: float) -> float:
        """The KL that an export may be from the trained model, if rounding alone causes so much."""
        return _SHARE_OF_FINE_TUNE * _trimmed_mean(self._fine_tune_kl_by_position) + _TIMES_ROUNDING * rounding_kl

    def _base_rounding_kl(self, dtype: torch.dtype) -> float:
        """The KL that rounding alone causes in the base: of training's arithmetic, and of weights in `dtype`."""
        # Training recorded the base's outputs too. Run the base again with rounded weights, and see how far it is off.
        rounded = self._outputs(dtype, torch.float32, with_adapter=False)
        observed_kl = _trimmed_mean(divergences(self.probe.untuned, rounded))

        # A base that has changed since training is off as well, and must not raise its own tolerance by that.
        # So cap the figure with one that needs no record. A GPU rounds in more places than we simulate, which is
        # allowed for only if a checksum proves the base intact.
        slack = _TIMES_ROUNDING if self._has_base_checksum else 1
        return min(observed_kl, slack * self._simulated_rounding_kl(dtype, with_adapter=False) + _KL_BETWEEN_DEVICES)

    def _simulated_rounding_kl(self, dtype: torch.dtype, with_adapter: bool) -> float:
        """Between the same model run without rounding and with it."""
        exact = self._outputs(torch.float32, torch.float32, with_adapter=with_adapter)
        rounded = self._outputs(dtype, self.trained_weights.precision.dtype, with_adapter=with_adapter)
        return _trimmed_mean(divergences(exact, rounded))

    def _run_unmerged(self, weight_type: torch.dtype, compute_type: torch.dtype, *, with_adapter: bool) -> Tensor:
        """The log-probabilities of the base in `weight_type`. The adapter stays apart, so none of it is rounded away.

        Most CPUs are far too slow at computing in `compute_type`, so each module's output is rounded to it instead.
        """

        def round_output(module: nn.Module, inputs: object, output: object) -> object:
            if isinstance(output, Tensor) and output.is_floating_point():
                return output.to(compute_type).to(output.dtype)
            return output

        streamed = StreamedModel.unmerged(self.job, weight_type)
        with bars.phase("Measuring"), streamed.running() as model:
            for module in model.module.modules():
                module.register_forward_hook(round_output)
            with nullcontext() if with_adapter else model.peft.disable_adapter():
                log_probabilities, _ = self._measure_probe(streamed, model)
            return log_probabilities


def _trimmed_mean(kl_by_position: Tensor) -> float:
    """The mean without the worst tenth. In a mixture, rounding sends a few tokens to other experts."""
    count = len(kl_by_position) * 9 // 10
    return float(kl_by_position.sort().values[:count].mean())
