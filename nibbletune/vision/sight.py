"""A model's inputs for tokens among which are pictures: their features, their positions and their types."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from nibbletune.base.source import ModelSource
from nibbletune.devices.copies import on_device_of
from nibbletune.model.adapted import AdaptedModel
from nibbletune.pictures import tokens
from nibbletune.pictures.gallery import Gallery, Picture
from nibbletune.vision.towers import CachedTower, RunningTower, Tower

_STAND_IN_ID = 0


class Sight:
    """Shows a gallery's pictures to one model. Tokens may come in any order, and a picture in pieces."""

    def __init__(
        self, model: AdaptedModel, gallery: Gallery, device: torch.device, stored_as: ModelSource | None = None
    ) -> None:
        """A tower that the model lacks is read from `stored_as`, which by default is the model's own source."""
        self.gallery = gallery
        self.placeholder_id = gallery.processor.placeholder_id
        self.tower = _tower_for(model, gallery, device, stored_as or model.source)
        self._wrapper = model.module.base_model
        self._to_device = partial(on_device_of, torch.empty(0, device=device))
        self._has_rotary_grid = hasattr(self._wrapper, "get_rope_index")
        self._token_types = _token_types_for_masks(self._wrapper)
        self._grid_positions = cache(self._ask_for_grid_positions)
        # Some wrappers cast features to the type of their first parameter, which may be an embedding in a narrower one.
        anchor = torch.empty(0, dtype=model.precision.dtype, device=device)
        self._wrapper.register_parameter("anchor", nn.Parameter(anchor, requires_grad=False))

    @property
    def looks_both_ways(self) -> bool:
        """Whether a picture's tokens also attend to its later ones."""
        return self._token_types is not None

    def prepare(self, pictures: Sequence[Picture], rank: int = 0) -> None:
        """Let a frozen tower see them all now. Before the text model is loaded, it has the device to itself."""
        if isinstance(self.tower, CachedTower):
            self.tower.fill(pictures, rank)

    def inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
        """For tokens as (rows, tokens). Each one's position must include the `shifts` of the tokens before it."""
        is_picture = ids < 0
        inputs: dict[str, Any] = {
            "input_ids": self._to_device(self.model_ids(ids)),
            "position_ids": self._to_device(positions),
        }
        if not is_picture.any():
            return inputs
        inputs["mm_encoder_outputs"] = {"image": self.encoder_output(ids[is_picture])}
        if self._has_rotary_grid:
            inputs["position_ids"] = self._to_device(positions + self._places_in_grids(ids))
        if self._token_types:
            inputs[self._token_types] = self._to_device(is_picture.astype(np.int64))
        return inputs

    def inputs_of_rows(self, ids: np.ndarray, mask: np.ndarray | int = 1) -> dict[str, Any]:
        """For rows that are each one sequence. `mask` is 0 at any padding."""
        steps = mask + self.shifts(ids)
        return self.inputs(ids, positions=steps.cumsum(1) - steps)

    def model_ids(self, ids: np.ndarray) -> np.ndarray:
        """Placeholders for the pictures. One that the model wrote itself has no features, and gets another id."""
        written = np.where(ids == self.placeholder_id, _STAND_IN_ID, ids)
        return np.where(ids < 0, self.placeholder_id, written)

    def shifts(self, ids: np.ndarray) -> np.ndarray:
        """How far each token moves the positions of all later ones. In a grid, a picture takes as many as its side."""
        shifts = np.zeros(ids.shape, np.int64)
        for picture in self.gallery.pictures_in(ids) if self._has_rotary_grid else ():
            is_own = (ids < 0) & (tokens.keys(ids) == picture.key)
            shifts[is_own] = -1
            is_last = is_own & (tokens.places(ids) == picture.tokens - 1)
            shifts[is_last] += self._grid_positions(picture.tokens, *picture.grid).max() + 1
        return shifts

    def encoder_output(self, ids: np.ndarray) -> ModelOutput:
        """The features of these picture tokens, in the form in which the model's own tower would give them."""
        pictures = self.gallery.pictures_in(ids)
        features = self.tower.features(pictures)
        starts = np.cumsum([0, *(picture.tokens for picture in pictures)])
        start_of = {picture.key: start for picture, start in zip(pictures, starts, strict=False)}
        rows = np.array([start_of[key] for key in tokens.keys(ids).tolist()]) + tokens.places(ids)
        values = torch.cat([each.values for each in features], dim=1)
        first, *further = values.index_select(1, on_device_of(values, rows))
        return ModelOutput(
            pooler_output=[first] if features[0].come_as_list else first,
            deepstack_features=[[stream] for stream in further],
        )

    def _places_in_grids(self, ids: np.ndarray) -> np.ndarray:
        """What each token's time, row and column add to its position. They are the first dimension."""
        places = np.zeros((3, *ids.shape), np.int64)
        for picture in self.gallery.pictures_in(ids):
            is_own = (ids < 0) & (tokens.keys(ids) == picture.key)
            places[:, is_own] = self._grid_positions(picture.tokens, *picture.grid)[:, tokens.places(ids[is_own])]
        return places

    def _ask_for_grid_positions(self, count: int, *grid: int) -> np.ndarray:
        """The model's own positions for a picture that stands first."""
        ids = torch.full((1, count), self.placeholder_id)
        positions: Tensor
        positions, _ = self._wrapper.get_rope_index(
            ids, mm_token_type_ids=torch.ones_like(ids), image_grid_thw=torch.tensor([grid])
        )
        return positions[:, 0].numpy()


def _tower_for(model: AdaptedModel, gallery: Gallery, device: torch.device, source: ModelSource) -> Tower:
    if model.anatomy.vision_towers:
        return RunningTower(model.module, gallery.processor, device, model.precision)
    return CachedTower(source, gallery.processor, device, model.precision.dtype)


def _token_types_for_masks(wrapper: Any) -> str | None:
    """The name under which the model wants to know which tokens are pictures, if its masks depend on that."""
    parameters = inspect.signature(wrapper.forward).parameters
    if "token_type_ids" in parameters:
        return "token_type_ids"
    is_for_pictures = getattr(wrapper.config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return "mm_token_type_ids" if is_for_pictures else None
