"""A checkpoint's tensors, read one at a time under the names that the loaded model gives them."""

import copy
import hashlib
import re
from collections.abc import Iterator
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

from nibbletune.base.source import ModelSource
from nibbletune.base.tensor_files import WeightFiles
from nibbletune.formats.checkpoint_format import KeptFormat
from nibbletune.formats.codec import Encoded
from nibbletune.io import files
from nibbletune.io.errors import UsageError


@dataclass
class Origin:
    """The stored weights behind one of the model's tensors, or behind several that are converted together."""

    first_target: str
    converter: Any = None
    stored: dict[str, str] = field(default_factory=dict)  # Each one's name, and the converter's pattern that it fits.

    def pieces(self) -> list[str]:
        """If these are single experts' matrices, their names in the order of their rows in the stack."""
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(self.converter, "operations", ())]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return []
        kinds = [[name for name, own in self.stored.items() if own == kind] for kind in self.converter.source_patterns]
        return [name for expert in zip(*filter(None, kinds), strict=True) for name in expert]


class StoredTensors:
    def __init__(self, source: ModelSource) -> None:
        self._skeleton = model = source.skeleton(with_towers=True)  # Its tables say how stored names map to its own.
        self._files, self._base = WeightFiles(source.repository, source.float_format), source.name
        self._parts: dict[str, dict[str, str]] = {}  # A weight that is stored quantized has several.
        for stored in sorted(self._files.parts, key=dot_natural_key):
            weight, suffix = _weight_and_suffix(stored, source.quantization)
            self._parts.setdefault(weight, {})[suffix] = stored

        transforms = get_model_conversion_mapping(model)
        renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        converters = [item for item in transforms if isinstance(item, WeightConverter)]
        expected, origins = model.state_dict(), dict[str, Origin]()
        for key in self._parts:
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected:
                continue
            converter = next((item for item in converters if pattern in item.source_patterns), None)
            origin = origins.setdefault(name, Origin(name, converter))
            origin.stored[key] = pattern or ""
            for target in converter.target_patterns[1:] if converter else ():
                origins[name.replace(converter.target_patterns[0], target)] = origin  # type: ignore[union-attr]
        self._with_towers, self._tied = origins, source.anatomy.tied
        self.origins = {name: origin for name, origin in origins.items() if name in source.anatomy.shapes}

    def passthrough(self) -> list[str]:
        """The stored weights that the model has no use for: towers, and heads that draft further tokens."""
        used = {key for origin in self.origins.values() for key in origin.stored}
        return [key for key in self._parts if key not in used]

    def passthrough_bytes(self) -> int:
        return self._files.size({stored for key in self.passthrough() for stored in self._parts[key].values()})

    def read_stored(self, key: str) -> Encoded:
        """A weight as {"weight": ...}, with its other parts beside it if it is stored quantized."""
        return {part: self._files.read(stored) for part, stored in self._parts[key].items()}

    def is_expanded(self, key: str) -> bool:
        return len(self._files.parts.get(key, ())) > 1

    def read(self, name: str) -> Encoded:
        origin = self.origins[name]
        if origin.converter is None:
            return self.read_stored(next(iter(origin.stored)))
        if any(len(self._parts[key]) > 1 for key in origin.stored):
            raise UsageError(f"{self._base} stores {name} quantized in a layout of its own. Use the unquantized model.")
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.stored.items():
            converter.add_tensor(origin.first_target, key, pattern, partial(self._files.read, key))
        value = converter.convert(origin.first_target, model=self._skeleton, config=self._skeleton.config)[name]
        return {"weight": value[0] if isinstance(value, list) else value}

    def as_stored(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of one origin under the checkpoint's own names, since other programs know only those."""
        origin = self.origins[first := next(iter(tensors))]
        if origin.converter is None:
            yield next(iter(origin.stored)), tensors[first]
        elif pieces := origin.pieces():
            yield from zip(pieces, tensors[first].flatten(0, 1).chunk(len(pieces)), strict=True)
        else:
            for key, tensor in revert_weight_conversion(self._skeleton, tensors).items():
                # Some conversions transpose only where the shape calls for it, and so never back.
                is_turned = tensor.ndim == 3 and key in origin.stored and self._files.shape(key) == tensor.mT.shape
                yield key, tensor.mT if is_turned and tensor.shape != tensor.mT.shape else tensor

    def checksum(self) -> str:
        """Some checkpoints store a tied tensor twice, and others once. Its second copy counts only if it differs."""
        own = {name: origin for name, origin in self.origins.items() if not self._is_a_copy(name)}
        return files.digest(self._files.hashes(self._stored_names(own)))

    @cached_property
    def fingerprint(self) -> str:
        """Tells one model from another before it is loaded. It misses damage."""
        samples = {name: values for file in self._files.files for name, values in file.first_values().items()}
        used = {samples[part] for name in self._stored_names(self._with_towers) for part in self._files.parts[name]}
        return hashlib.sha256(b"".join(sorted(used))).hexdigest()[:24]

    def _is_a_copy(self, name: str) -> bool:
        if (twin := self._tied.get(name, "")) not in self.origins:
            return False
        own, other = (self._files.hashes(self._stored_names({key: self.origins[key]})) for key in (name, twin))
        return list(own.values()) == list(other.values())

    def _stored_names(self, origins: dict[str, Origin]) -> set[str]:
        parts = (self._parts[key] for origin in origins.values() for key in origin.stored)
        return {stored for own in parts for part, stored in own.items() if part != "weight_format"}


def _weight_and_suffix(stored: str, quantization: KeptFormat | None) -> tuple[str, str]:
    """The weight that a stored tensor belongs to, and which of its tensors that is."""
    match = re.fullmatch(rf"(.+?)\.({quantization.tensor_suffixes})", stored) if quantization else None
    return (f"{match[1]}.weight", match[2]) if match else (stored, "weight")
