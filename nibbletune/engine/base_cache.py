"""A loaded base's frozen tensors, kept for a sweep's next trial, whose adapter may have another shape."""

from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.engine.engine import Engine
from nibbletune.formats.layers import Quantized
from nibbletune.io import console


class BaseWeightsCache:
    """Hands the base from one run to the next, so that it is read and quantized once."""

    def __init__(self) -> None:
        self._weights: FrozenWeights | None = None  # Of the last run.
        self._tensors: dict[str, Tensor | Quantized] = {}

    def take_for(self, weights: FrozenWeights) -> dict[str, Tensor | Quantized]:
        """The tensors, if the new run holds the same weights in the same way.

        The cache keeps none, since offloading and sharding take them apart.
        """
        last = self._weights
        tensors = self._tensors
        self._weights = weights
        self._tensors = {}
        if last and tensors and _key(last) == _key(weights):
            weights.stored = last.stored  # With the checksums that it took as it read them.
            return tensors
        if last:
            console.notice("the base is loaded again: the last run held it in another way, split it up, or diverged.")
        return {}

    def keep(self, engine: Engine) -> None:
        """Keep a finished run's tensors, unless offloading or FSDP has split them up."""
        if not engine.plan.host_layers and not engine.planner.options.fsdp:
            self._tensors = engine.policy.model.frozen_matrices()


def _key(weights: FrozenWeights) -> tuple[object, ...]:
    return weights.source.name, weights.source.repository.commit, weights.precision, weights.anatomy.shapes
