"""The base's own processor, which turns a picture into the tower's inputs and into a prompt's placeholders."""

import inspect
import math
from functools import cache, cached_property
from typing import Any

from PIL import Image
from transformers import AutoProcessor
from transformers.utils import is_torchvision_available

from nibbletune.base import skeletons
from nibbletune.base.source import ModelSource
from nibbletune.io import console, files
from nibbletune.io.errors import BadRow, UsageError, brief
from nibbletune.pictures.gallery import Gallery, Layout

FILES = ("preprocessor_config.json", "processor_config.json")
_SOFT_TOKEN_COUNTS = (70, 140, 280, 560, 1120)  # Gemma 4's processor takes no others.
_CHANNELS = 3


def open_gallery(source: ModelSource, max_pixels: int | None, may_fetch: bool = False) -> Gallery | None:
    """An empty gallery for this base, or None if it cannot see."""
    if not can_see(source):
        return None
    return Gallery(PictureProcessor(source, max_pixels), source.repository.hub.cache_dir, may_fetch)


def can_see(source: ModelSource) -> bool:
    """Whether it has a vision tower whose features take the place of tokens, and can be handed to it."""
    config = source.config
    if source.text_config is config or getattr(config, "image_token_id", None) is None:
        return False
    model_class = skeletons.auto_class(config, source.view)._model_mapping.get(type(config), None)
    return model_class is not None and "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters


class PictureProcessor:
    """It is loaded at the first picture, so a job with none pays nothing."""

    def __init__(self, source: ModelSource, max_pixels: int | None) -> None:
        self.source = source
        self.max_pixels = max_pixels
        self.placeholder_id: int = source.config.image_token_id
        self._layouts = cache(self._measure)

    @property
    def marker(self) -> str:
        return str(self._processor.image_token)

    def layout(self, size: tuple[int, int]) -> Layout:
        return self._layouts(size)

    def prepare(self, image: Image.Image, text: str | None = None) -> dict[str, Any]:
        return dict(self._call(image, text or self.marker, return_tensors="pt"))

    def settings(self) -> dict[str, Any]:
        return dict(self._processor.image_processor.to_dict())

    def fingerprint(self) -> str:
        paths = filter(None, map(self.source.repository.file, FILES))
        return files.digest(list(map(files.checksum, paths)), self.max_pixels, self.source.settings)

    def template_as_served(self, template: str) -> str:
        """llama.cpp writes an empty line before a SmolVLM's picture of a single tile, so training writes one too."""
        tile = getattr(self._own.image_processor, "max_image_size", None) if self.max_pixels else None
        if not tile or self.bounds.get("size") != dict(tile) or f"'{self.marker}'" not in template:
            return template
        console.notice(
            "the chat template gets an empty line before each picture, as llama.cpp writes one for one tile."
        )
        return template.replace(f"'{self.marker}'", rf"'\n\n{self.marker}'")

    @cached_property
    def bounds(self) -> dict[str, Any]:
        """The settings of the image processor that --max_pixels changes."""
        if not self.max_pixels:
            return {}
        bounds = _bounds(self._own.image_processor, self.max_pixels)
        if not bounds:
            console.notice("--max_pixels has no effect: this model sees every picture at one size.")
        return bounds

    @cached_property
    def _own(self) -> Any:
        repository = self.source.repository
        try:
            processor = AutoProcessor.from_pretrained(repository.location, **repository.arguments())
        except Exception as error:  # Each family's processor raises its own.
            if "torchvision" in str(error).lower() and not is_torchvision_available():
                raise UsageError(
                    f"the processor of {repository.name} needs torchvision: pip install torchvision"
                ) from None
            raise UsageError(f"cannot load the processor of {repository.name}: {brief(error)} Check it.") from None
        if not hasattr(processor, "image_processor"):
            raise UsageError(f"{repository.name} has no {FILES[0]}, which pictures need. Copy its makers' into it.")
        return processor

    @cached_property
    def _processor(self) -> Any:
        processor = self._own
        own = processor.image_processor
        processor.image_processor = type(own).from_dict(own.to_dict() | self.bounds)
        return processor

    def _call(self, image: Image.Image, text: str, **options: Any) -> Any:
        return self._processor(images=[[image]], text=[text], add_special_tokens=False, **options)

    def _measure(self, size: tuple[int, int]) -> Layout:
        try:
            inputs = self._call(Image.new("RGB", size, "white"), self.marker, return_text_replacement_offsets=True)
        except (ValueError, RuntimeError, IndexError) as error:
            raise BadRow(f"has a shape that the model's processor refuses ({brief(error).rstrip('.')})") from None
        ((replacement,),) = inputs["text_replacement_offsets"]
        (ids,) = inputs["input_ids"]
        frames = getattr(self._processor.image_processor, "temporal_patch_size", 1)
        values_in_a_patch = _CHANNELS * frames * self.source.config.vision_config.patch_size**2
        values = sum(math.prod(pixels.shape) for pixels in inputs["pixel_values"])
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else []
        tokens = sum(int(token) == self.placeholder_id for token in ids)
        return Layout(replacement["replacement"], tokens, values // values_in_a_patch, grid)


def _bounds(processor: Any, max_pixels: int) -> dict[str, Any]:
    """Each kind of processor has its own measure. It gets the largest within `max_pixels`, or else its least."""
    settings = processor.to_dict()
    size = settings.get("size") or {}
    merged = settings.get("merge_size") or settings.get("pooling_kernel_size") or 1
    if "max_soft_tokens" in settings:
        tokens = max_pixels // (settings["patch_size"] * merged) ** 2
        fitting = [count for count in _SOFT_TOKEN_COUNTS if count <= tokens]
        return {"max_soft_tokens": max(fitting, default=_SOFT_TOKEN_COUNTS[0])}
    if "max_image_tokens" in settings:
        return {"max_image_tokens": max(1, max_pixels // (settings["patch_size"] * merged) ** 2)}
    if "merge_size" in settings and "longest_edge" in size:  # Qwen's edges are areas.
        return {"size": {"shortest_edge": min(size["shortest_edge"], max_pixels), "longest_edge": max_pixels}}
    if size.keys() == {"longest_edge"}:
        tile = settings.get("max_image_size", {}).get("longest_edge", 1)
        return {"size": {"longest_edge": max(1, math.isqrt(max_pixels) // tile) * tile}}
    return {}
