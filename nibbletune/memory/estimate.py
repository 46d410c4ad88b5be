"""The bytes that a device holds at the peak of a step, worked out from the model's anatomy. It needs no weights."""

from collections.abc import Collection

import torch

from nibbletune.config.options import TrainConfig
from nibbletune.kernels import loss
from nibbletune.kernels.fast_path import Optimization
from nibbletune.memory.activations import ActivationCounter, MicroBatchSize, forward_bytes_per_token
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.towers import PROCESSOR_BYTES, TowerSizes
from nibbletune.memory.weights import WeightSizes
from nibbletune.memory.workload import TeacherSizes, Workload
from nibbletune.model.adapted import AdaptedModel

_RUNTIME_BYTES = {"cpu": 760 << 20, "cuda": 512 << 20}  # Python and the libraries; on a GPU, kernels' workspaces.
_FLOAT32_BYTES = 4
_LOGIT_BYTES = 3 * _FLOAT32_BYTES  # Three copies.
_TENSORS_AT_THE_HEAD = 6  # As wide as the hidden states.
# The memory that activations take, as a multiple of their own bytes.
_SLACK = 1.05
_SLACK_WITH_HOLES = 1.25


class MemoryEstimator:
    """Adds up what training needs on one device: the weights, the adapter, activations, workspace and the runtime."""

    def __init__(
        self,
        model: AdaptedModel,
        config: TrainConfig,
        workload: Workload,
        labels_per_step: int,
        devices: list[torch.device],
        heap_has_holes: bool,
    ) -> None:
        self.model = model
        self.anatomy = model.anatomy
        self.devices = devices
        self.device_type = devices[0].type
        self.weights = WeightSizes(model, devices)
        self.activations = ActivationCounter(model, config.adapter, self.device_type)
        self.tower = TowerSizes(model, workload.pictures) if workload.pictures else None
        self._teacher = TeacherSizes(workload.teacher, devices, labels_per_step) if workload.teacher else None
        self._sampler_leaves_holes = heap_has_holes and workload.sampling is not None
        self._slack = _SLACK_WITH_HOLES if heap_has_holes else _SLACK
        self._bytes_per_adapter_weight = _bytes_per_adapter_weight(config.training.optim, workload.has_reference)

    def estimate(
        self, plan: MemoryPlan, size: MicroBatchSize, optimizations: Collection[Optimization], shards: int
    ) -> dict[str, int]:
        """Bytes by category, for a micro-batch of this size."""
        estimate = self._for_text_model(plan, size, optimizations, shards)
        if self._sampler_leaves_holes:  # In the heap, where its copies of weights were.
            estimate["workspace"] += self.weights.copies_within(estimate["activations"]).bytes
        if self.tower and self.device_type == "cpu":
            estimate["runtime"] += PROCESSOR_BYTES
        if self.tower and self.tower.is_adapted:
            estimate["activations"] += self.tower.in_a_step(size.tokens)
        if self._teacher:
            estimate["teacher"] = self._teacher.beside(estimate["activations"], size.tokens, shards)
        return estimate

    def scoring_bytes_per_token(self, optimizations: Collection[Optimization]) -> int:
        logits = 0 if Optimization.LOSS in optimizations else _LOGIT_BYTES * self.anatomy.vocab_size
        return forward_bytes_per_token(self.anatomy, self.model.precision.dtype) + logits

    def _for_text_model(
        self, plan: MemoryPlan, size: MicroBatchSize, optimizations: Collection[Optimization], shards: int
    ) -> dict[str, int]:
        kept_layers = len(self.anatomy.layers) - plan.checkpointed_layers  # They are not recomputed.

        # These count numbers a token.
        saved_by_layers = kept_layers * self.activations.saved_per_token(size, optimizations)
        recomputed_inputs = 0 if plan.host_inputs else plan.checkpointed_layers * self.anatomy.hidden_size
        saved = (saved_by_layers + recomputed_inputs) / len(self.devices)
        working = self.activations.working_per_token(size, optimizations, is_recomputed=not kept_layers)
        at_the_head = _TENSORS_AT_THE_HEAD * self.anatomy.hidden_size

        bytes_per_number = size.tokens * self.model.precision.dtype.itemsize * self._slack
        masks_and_scores = self.activations.mask_and_score_bytes(size, optimizations)
        # The loss has freed its memory when the last layer's backward pass begins, so only its excess counts.
        loss_excess = max(0, self._logit_bytes(size, optimizations) + (at_the_head - working) * bytes_per_number)
        return {
            "weights": int(self.weights.on_device(plan, shards)),
            "adapter": int(self._adapter_bytes(kept_layers)),
            "activations": int((saved + working) * bytes_per_number + masks_and_scores),
            "workspace": int(self.weights.dequantizing_bytes + loss_excess),
            "runtime": _RUNTIME_BYTES[self.device_type],
        }

    def _logit_bytes(self, size: MicroBatchSize, optimizations: Collection[Optimization]) -> int:
        if Optimization.LOSS in optimizations:
            return _LOGIT_BYTES * loss.TILE_ELEMENTS[self.device_type]
        return _LOGIT_BYTES * size.tokens * self.anatomy.vocab_size

    def _adapter_bytes(self, kept_layers: int) -> float:
        # A layer that is not recomputed also saves a copy of its adapter in the compute dtype.
        cast_copy = self.model.precision.dtype.itemsize * kept_layers / len(self.anatomy.layers)
        return self.weights.adapter_weight_count * (self._bytes_per_adapter_weight + cast_copy) / len(self.devices)


def generation_overhead(weights: WeightSizes, device: torch.device) -> int:
    """The bytes that generation needs beside the frozen weights and the tokens."""
    adapter = _FLOAT32_BYTES * weights.adapter_weight_count
    return weights.dequantizing_bytes + adapter + _RUNTIME_BYTES[device.type]


def _bytes_per_adapter_weight(optim: str, has_reference: bool) -> int:
    weight_and_gradient = 2 * _FLOAT32_BYTES
    two_moments = 2 if "8bit" in optim else 2 * _FLOAT32_BYTES
    reference_copy = _FLOAT32_BYTES if has_reference else 0
    return weight_and_gradient + two_moments + reference_copy
