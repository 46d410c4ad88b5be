"""A checkpoint's tensors, read one at a time under the names that the loaded model gives them."""

import copy
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from nibbletune.base.llama_cpp.families import Family
from nibbletune.base.llama_cpp.repository import GGUFRepository
from nibbletune.base.llama_cpp.weights import GGUFWeights
from nibbletune.base.source import ModelSource
from nibbletune.base.tensor_files import TensorFile, Tensors, WeightFiles, weight_paths
from nibbletune.formats.checkpoints.checkpoint_format import KeptFormat
from nibbletune.formats.codec import Encoded
from nibbletune.io import files
from nibbletune.io.errors import UsageError


@dataclass
class Origin:
    """The stored weights behind one of the model's tensors, or behind several that are converted together."""

    first_target: str
    converter: Any = None
    stored: dict[str, str] = field(default_factory=dict)  # Each one's name, and the converter's pattern that it fits.

    def expert_matrices(self) -> list[str]:
        """The names of single experts' matrices, in the order of their rows in the stack. Empty for other weights."""
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(self.converter, "operations", ())]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return []
        by_projection = []  # Such as all experts' gates, and then all their ups.
        for pattern in self.converter.source_patterns:
            names = [name for name in self.stored if self.stored[name] == pattern]
            if names:
                by_projection.append(names)
        return [name for expert in zip(*by_projection, strict=True) for name in expert]


class StoredTensors:
    """A checkpoint's weights. A `key` is a weight's name in the checkpoint, and a `name` is the loaded model's."""

    def __init__(self, source: ModelSource) -> None:
        self._base_name = source.name
        self._skeleton = source.skeleton(with_towers=True)  # Its tables say how stored names map to its own.
        self._files = WeightFiles(_open_files(source), source.float_format)
        self._tensors_of: dict[str, dict[str, str]] = {}  # By suffix. A weight that is stored quantized has several.
        for stored in sorted(self._files.components, key=dot_natural_key):
            key, suffix = _weight_and_suffix(stored, source.quantization)
            self._tensors_of.setdefault(key, {})[suffix] = stored

        self._refuse_scaled_activations()

        self._with_towers = _find_origins(self._skeleton, self._tensors_of)
        self._tied = source.anatomy.tied
        self.origins = {name: origin for name, origin in self._with_towers.items() if name in source.anatomy.shapes}

    def keys(self) -> list[str]:
        return list(self._tensors_of)

    def passthrough(self) -> list[str]:
        """The stored weights that the model has no use for: towers, and heads that draft further tokens."""
        used = {key for origin in self.origins.values() for key in origin.stored}
        return [key for key in self._tensors_of if key not in used]

    def passthrough_bytes(self) -> int:
        return self._files.size({stored for key in self.passthrough() for stored in self._tensors_of[key].values()})

    def read_stored(self, key: str) -> Encoded:
        """A weight as {"weight": ...}, with its other tensors beside it if it is stored quantized."""
        return {suffix: self._files.read(stored) for suffix, stored in self._tensors_of[key].items()}

    def is_expanded(self, key: str) -> bool:
        """Whether a weight is stored with scales, as in FP8, and read as floating point."""
        return len(self._files.components.get(key, ())) > 1

    def read(self, name: str) -> Encoded:
        origin = self.origins[name]
        if origin.converter is None:
            return self.read_stored(next(iter(origin.stored)))
        if any(len(self._tensors_of[key]) > 1 for key in origin.stored):
            raise UsageError(
                f"{self._base_name} stores {name} quantized in a layout of its own. Use the unquantized model."
            )
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.stored.items():
            converter.add_tensor(origin.first_target, key, pattern, partial(self._files.read, key))
        value = converter.convert(origin.first_target, model=self._skeleton, config=self._skeleton.config)[name]
        return {"weight": value[0] if isinstance(value, list) else value}

    def as_stored(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of one origin under the checkpoint's own names, since other programs know only those."""
        name = next(iter(tensors))
        origin = self.origins[name]
        expert_keys = origin.expert_matrices()
        if origin.converter is None:
            yield next(iter(origin.stored)), tensors[name]
        elif expert_keys:
            yield from zip(expert_keys, tensors[name].flatten(0, 1).chunk(len(expert_keys)), strict=True)
        else:
            for key, tensor in revert_weight_conversion(self._skeleton, tensors).items():
                # Some conversions transpose only where the shape calls for it, and so never back.
                if key in origin.stored and self._is_stored_transposed(key, tensor):
                    yield key, tensor.mT
                else:
                    yield key, tensor

    def checksum(self) -> str:
        """A hash of every byte of the weights that the model uses.

        Some checkpoints store a tied tensor twice, and others once. Its second copy counts only if it differs.
        """
        return self.checksum_of(name for name in self.origins if not self._is_a_copy(name))

    def checksum_of(self, names: Iterable[str]) -> str:
        return files.digest(self._files.hashes(self._stored_names(self.origins[name] for name in names)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a little of each weight. It tells one model from another before it is loaded, but misses damage."""
        samples = {name: values for file in self._files.files for name, values in file.first_values().items()}
        stored_names = self._stored_names(self._with_towers.values())
        used = {samples[component] for name in stored_names for component in self._files.components[name]}
        return hashlib.sha256(b"".join(sorted(used))).hexdigest()[:24]

    def _refuse_scaled_activations(self) -> None:
        """AWQ divides some families' activations by scales, for which transformers' layers have no place."""
        for key, tensors in self._tensors_of.items():
            if tensors.keys() == {"scales"}:
                raise UsageError(
                    f"{self._base_name} scales the output of {key.removesuffix('.weight')}, which we cannot do. "
                    "Use the unquantized model."
                )

    def _is_stored_transposed(self, key: str, tensor: Tensor) -> bool:
        return tensor.ndim == 3 and self._files.shape(key) == tensor.mT.shape and tensor.shape != tensor.mT.shape

    def _is_a_copy(self, name: str) -> bool:
        """Whether this is a tied tensor that is stored a second time, with the same bytes."""
        twin = self._tied.get(name)
        if twin is None or twin not in self.origins:
            return False
        return self._hashes(name) == self._hashes(twin)

    def _hashes(self, name: str) -> list[str]:
        return list(self._files.hashes(self._stored_names([self.origins[name]])).values())

    def _stored_names(self, origins: Iterable[Origin]) -> set[str]:
        keys = [key for origin in origins for key in origin.stored]
        return {stored for key in keys for suffix, stored in self._tensors_of[key].items() if suffix != "weight_format"}


def _open_files(source: ModelSource) -> list[Tensors]:
    repository = source.repository
    if isinstance(repository, GGUFRepository):
        return [GGUFWeights(repository, Family(source.text_config), source.anatomy)]
    return [TensorFile(path) for path in weight_paths(repository)]


def _find_origins(model: Any, keys: Iterable[str]) -> dict[str, Origin]:
    """Where each of the model's tensors comes from, by transformers' own rules of renaming and converting."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    expected = model.state_dict()
    origins: dict[str, Origin] = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name = key
            pattern = None
        if name not in expected:
            continue
        converter = _converter_for(pattern, converters)
        origin = origins.setdefault(name, Origin(name, converter))
        origin.stored[key] = pattern or ""
        if converter:  # It may make several of the model's tensors, and `name` is only the first.
            for target in converter.target_patterns[1:]:
                origins[name.replace(converter.target_patterns[0], target)] = origin
    return origins


def _converter_for(pattern: str | None, converters: list[Any]) -> Any:
    for converter in converters:
        if pattern in converter.source_patterns:
            return converter
    return None


def _weight_and_suffix(stored: str, quantization: KeptFormat | None) -> tuple[str, str]:
    """The weight that a stored tensor belongs to, and which of its tensors that is."""
    match = re.fullmatch(rf"(.+?)\.({quantization.tensor_suffixes})", stored) if quantization else None
    if match:
        return f"{match[1]}.weight", match[2]
    return stored, "weight"
