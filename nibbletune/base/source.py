"""A base model before its weights are read: its config, its anatomy, and how it is stored."""

import copy
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from nibbletune import runs
from nibbletune.base import skeletons
from nibbletune.base.anatomy import Anatomy
from nibbletune.base.llama_cpp.repository import GGUFRepository
from nibbletune.base.repository import Repository
from nibbletune.base.skeletons import View
from nibbletune.formats import registry
from nibbletune.formats.checkpoints.checkpoint_format import ExpandedFormat, KeptFormat
from nibbletune.io import files
from nibbletune.io.errors import UsageError, brief
from nibbletune.runs.record import ExportRecord
from nibbletune.runs.stored import read_export_record

# Settings that change nothing in what a model computes.
_INCIDENTAL = {
    *("transformers_version", "_name_or_path", "use_cache", "id2label", "label2id", "auto_map", "meta"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}


class ModelSource:
    """All that a base's small files say of it. It downloads no weights."""

    def __init__(self, repository: Repository, view: View = View.TEXT_PART) -> None:
        self.repository = repository
        self.name = repository.name
        self.view = view
        self.config = _read_config(repository)
        self.text_config = self.config.get_text_config()
        self.settings = dict(_flattened(json.loads(self.config.to_json_string(use_diff=False))))

        stored_as = registry.take_format(self.config, self.name)
        self.quantization = stored_as if isinstance(stored_as, KeptFormat) else None
        self.float_format = stored_as if isinstance(stored_as, ExpandedFormat) else None

        generation_path = repository.file("generation_config.json")
        self.generation_config = files.read_json(generation_path) if generation_path else {}

    @property
    def gguf_parts(self) -> list[Path]:
        """The base's GGUF file, which may be split. Empty for any other base."""
        return self.repository.parts if isinstance(self.repository, GGUFRepository) else []

    def export_record(self) -> ExportRecord | None:
        """What our export wrote down, if the model is one of our exports."""
        path = self.repository.file(runs.EXPORT)
        return read_export_record(path.parent) if path else None

    def tokenizer_home(self, name: str | None) -> Repository:
        """Where the tokenizer is: in `name`, which is --tokenizer, or else with the model."""
        if not name or name == self.name:
            return self.repository
        if name.endswith(".gguf"):
            return GGUFRepository(name, self.repository.hub, revision=None)
        return Repository(name, self.repository.hub, first_file="tokenizer_config.json")

    def skeleton(self, dtype: torch.dtype = torch.float32, vocab_size: int = 0, with_towers: bool = False) -> Any:
        """transformers' own model, frozen, with its parameters on the meta device."""
        config = copy.deepcopy(self.config)
        try:
            config.get_text_config().vocab_size = max(vocab_size, self.text_config.vocab_size)
            model = skeletons.build(config, self.view, dtype, self.repository.hub.trust_remote_code)
        except Exception as error:  # A model's constructor can raise anything.
            raise UsageError(f"{self.name} is no causal language model: {brief(error)} Choose another.") from None
        if config.is_encoder_decoder and hasattr(model.base_model, "encoder"):
            raise UsageError(f"{self.name} is no causal language model: it has an encoder. Choose another.")
        drops_towers = self.view == View.TEXT_PART and not with_towers
        model.dropped_towers = skeletons.drop_towers(model) if drops_towers else []
        return model

    def auto_class(self) -> str:
        return skeletons.auto_class(self.config, self.view).__name__

    @cached_property
    def anatomy(self) -> Anatomy:
        skeleton = self.skeleton()
        try:
            return Anatomy(skeleton)
        except (KeyError, ValueError, NotImplementedError):
            raise UsageError(
                f"{self.name} is not one embedding, a list of layers and a head, as we need. Choose another."
            ) from None

    def fitted_to(self, adapted_modules: Collection[str]) -> "ModelSource":
        """This base, in the first view that has all of an adapter's modules."""
        if self.text_config is self.config:
            return self
        for view in View:
            with suppress(UsageError):
                source = self if view == self.view else ModelSource(self.repository, view)
                if set(source.anatomy.modules) >= set(adapted_modules):
                    return source
        return self

    def held_bits(self, asked: int | None) -> int | None:
        """The bits to hold the weights in, given --bits. A base that is stored quantized stays as it is stored."""
        stored = self.quantization.bits if self.quantization else None
        if self.quantization and asked not in (None, stored):
            raise UsageError(
                f"--bits {asked} conflicts with a base stored in {self.quantization.description}. Leave it out."
            )
        return stored or asked

    def dequantized(self) -> "ModelSource":
        """The same architecture with plain layers."""
        plain = copy.copy(self)
        plain.quantization = None
        return plain

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype or self.text_config.dtype or torch.float32

    @property
    def context_length(self) -> int | None:
        for name in ("max_position_embeddings", "max_seq_len"):
            length = getattr(self.text_config, name, None)
            if length and length > 0:
                return length
        return None

    @property
    def unscaled_length(self) -> int | None:
        """The length beyond which attention depends on the length of the whole batch, and not on positions alone.

        LongRoPE and dynamic scaling then turn to other frequencies, and Llama 4 to another temperature.
        """
        if getattr(self.text_config, "attn_temperature_tuning", False):
            return self.text_config.floor_scale - 1
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "dynamic":
            return self.text_config.max_position_embeddings
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings")
        return None

    def eos_ids(self) -> list[int]:
        """The tokens that the model's makers taught it to stop at."""
        ids = []
        for declared in (self.generation_config.get("eos_token_id"), getattr(self.text_config, "eos_token_id", None)):
            if isinstance(declared, list):
                ids += declared
            elif declared is not None:
                ids.append(declared)
        return ids


def _read_config(repository: Repository) -> Any:
    if not repository.file("config.json"):
        is_adapter = repository.file("adapter_config.json")
        hint = "It is an adapter: give it to --lora_weights" if is_adapter else "Give --base_model a model's folder"
        gguf_file = min(repository.folder.glob("*.gguf"), default=None)
        if gguf_file:
            hint = f"Name a GGUF file itself, as in --base_model {gguf_file}"
        raise UsageError(f"{repository.name} has no config.json. {hint}.")
    try:
        return AutoConfig.from_pretrained(repository.location, **repository.arguments())
    except Exception as error:  # Config classes validate their fields with errors of many types.
        raise _unreadable(repository.name, error) from None


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in sorted(settings.keys() - _INCIDENTAL):
        if isinstance(settings[key], dict):
            yield from _flattened(settings[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", settings[key]


def _unreadable(name: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{name} needs to run code from its repository. If you trust it, pass --trust_remote_code.")
    return UsageError(f"cannot load {name}: {brief(error)} Check its files, or upgrade transformers.")
