"""A base model before its weights are read: its config, its anatomy, and how it is stored."""

import copy
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig

from nibbletune import runs
from nibbletune.base import skeletons
from nibbletune.base.anatomy import Anatomy
from nibbletune.base.repository import Repository
from nibbletune.base.skeletons import View
from nibbletune.formats import registry
from nibbletune.formats.checkpoint_format import ExpandedFormat, KeptFormat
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
    def __init__(self, repository: Repository, view: View = View.TEXT_PART) -> None:
        self.repository, self.name, self.view = repository, repository.name, view
        if not repository.file("config.json"):
            is_adapter = repository.file("adapter_config.json")
            hint = "It is an adapter: give it to --lora_weights" if is_adapter else "Give --base_model a model's folder"
            raise UsageError(f"{self.name} has no config.json. {hint}.")
        try:
            self.config = AutoConfig.from_pretrained(self.name, **repository.arguments())
        except Exception as error:  # Config classes validate their fields with errors of many types.
            raise _unreadable(self.name, error) from None
        self.text_config = self.config.get_text_config()
        self.settings = dict(_flattened(json.loads(self.config.to_json_string(use_diff=False))))
        stored_as = registry.take_format(self.config, self.name)
        self.quantization = stored_as if isinstance(stored_as, KeptFormat) else None
        self.float_format = stored_as if isinstance(stored_as, ExpandedFormat) else None
        self.generation_config = files.read_json(path) if (path := repository.file("generation_config.json")) else {}

    def export_record(self) -> ExportRecord | None:
        """If the model is one of our exports."""
        path = self.repository.file(runs.EXPORT)
        return read_export_record(path.parent) if path else None

    def tokenizer_home(self, name: str | None) -> Repository:
        """`name` is --tokenizer."""
        if not name or name == self.name:
            return self.repository
        return Repository(name, self.repository.hub, first="tokenizer_config.json")

    def skeleton(self, dtype: torch.dtype = torch.float32, vocab_size: int = 0, with_towers: bool = False) -> Any:
        """The stock model, frozen, with its parameters on the meta device."""
        config = copy.deepcopy(self.config)
        try:
            config.get_text_config().vocab_size = max(vocab_size, self.text_config.vocab_size)
            model = skeletons.build(config, self.view, dtype, self.repository.hub.trust_remote_code)
        except Exception as error:  # A model's constructor can raise anything.
            raise UsageError(f"{self.name} is no causal language model: {brief(error)} Choose another.") from None
        if config.is_encoder_decoder and hasattr(model.base_model, "encoder"):
            raise UsageError(f"{self.name} is no causal language model: it has an encoder. Choose another.")
        model.dropped_towers = skeletons.drop_towers(model) if self.view == View.TEXT_PART and not with_towers else []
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
        """In the first view that has all of an adapter's modules."""
        if self.text_config is self.config:
            return self
        for view in View:
            with suppress(UsageError):
                source = self if view == self.view else ModelSource(self.repository, view)
                if set(source.anatomy.modules) >= set(adapted_modules):
                    return source
        return self

    def held_bits(self, asked: int | None) -> int | None:
        """A base that is stored quantized stays as it is stored."""
        stored = self.quantization.bits if self.quantization else None
        if asked and stored and asked != stored:
            raise UsageError(f"--bits {asked} conflicts with a base stored in {stored} bits. Leave it out.")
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
        lengths = (getattr(self.text_config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((length for length in lengths if length and length > 0), None)

    @property
    def unscaled_length(self) -> int | None:
        """LongRoPE and dynamic scaling turn to other frequencies for every position of a longer input."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "dynamic":
            return self.text_config.max_position_embeddings
        return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None

    def eos_ids(self) -> list[int]:
        """The tokens that the model's makers taught it to stop at."""
        declared = (self.generation_config.get("eos_token_id"), getattr(self.text_config, "eos_token_id", None))
        return [i for ids in declared if ids is not None for i in (ids if isinstance(ids, list) else [ids])]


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
