"""The bytes that a vision tower takes."""

from collections.abc import Sequence

from nibbletune.model.adapted import AdaptedModel
from nibbletune.pictures.gallery import Picture

# What a layer holds for each patch while it runs forwards, as multiples of its two widths.
_HIDDEN_COPIES = 8
_INTERMEDIATE_COPIES = 2
_BACKWARD_FACTOR = 3
PROCESSOR_BYTES = 160 << 20  # In host memory: its libraries, its own tokenizer, and a picture on its way.


class TowerSizes:
    """It sees one picture at a time."""

    def __init__(self, model: AdaptedModel, pictures: Sequence[Picture]) -> None:
        config = model.source.config.vision_config
        itemsize = model.precision.dtype.itemsize
        per_patch = _HIDDEN_COPIES * config.hidden_size + _INTERMEDIATE_COPIES * config.intermediate_size
        self._working = max(picture.patches for picture in pictures) * per_patch * itemsize
        patches_per_token = max(picture.patches / picture.tokens for picture in pictures)
        self._kept_per_token = patches_per_token * (len(model.tower_layers()) + 2) * config.hidden_size * itemsize

        self.is_adapted = bool(model.anatomy.vision_towers)
        skeleton = model.source.skeleton(with_towers=True)
        towers = [skeleton.get_submodule(name) for name in model.anatomy.towers if "audio" not in name]
        self._frozen_weights = sum(weight.numel() for tower in towers for weight in tower.parameters()) * itemsize

    def in_a_step(self, tokens: int) -> int:
        """The activations of an adapted one, in a micro-batch that is all pictures. Its layers are recomputed."""
        return int(tokens * self._kept_per_token + _BACKWARD_FACTOR * self._working)

    def alone(self) -> int:
        """A frozen one, which has left before the text model is loaded."""
        return self._frozen_weights + self._working
