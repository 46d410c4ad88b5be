"""The base's tensors as a run holds them: quantized or cast, grown for added tokens, and read one at a time."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.source import ModelSource
from nibbletune.base.stored import StoredTensors
from nibbletune.formats.codec import Codec, Encoded, stack
from nibbletune.formats.dense import Dense
from nibbletune.formats.layers import QuantizedStack
from nibbletune.formats.precision import Precision
from nibbletune.io.errors import UsageError
from nibbletune.runs.record import BaseIdentity


class FrozenWeights:
    """A base's tensors in the precision of one run. Nothing is held here: each call reads from the checkpoint."""

    def __init__(
        self,
        source: ModelSource,
        precision: Precision,
        vocab_size: int = 0,
        replacements: dict[str, Tensor] | None = None,
    ) -> None:
        """`replacements` are base tensors that an adapter brings its own values for. No weight is read yet."""
        self.source = source
        self.precision = precision
        self.replacements = replacements or {}
        self.codec = precision.codec
        is_grown = vocab_size > source.anatomy.vocab_size
        if is_grown and source.anatomy.token_tables > 1:
            raise UsageError(
                f"{source.name} has several embeddings, which cannot grow. Use tokens that it already has."
            )
        self.anatomy = Anatomy(source.skeleton(vocab_size=vocab_size)) if is_grown else source.anatomy
        self.quantized = self._quantized_names()
        self._check_widths()

    def _quantized_names(self) -> set[str]:
        """The weights that a codec holds."""
        names: set[str] = set()
        if self.source.quantization or self.precision.bits < 16:
            names.update(self.anatomy.quantizable(self.precision.dtype, self.precision.quantizes_experts))
        if not self.precision.quantizes_towers:
            names = {name for name in names if not self.anatomy.is_in_vision_tower(name)}
        if self.source.quantization:  # The checkpoint may have quantized these too.
            names.update(self.anatomy.stacks)
            names.update(f"{router}.weight" for router in self.anatomy.routers)
        return names

    def _check_widths(self) -> None:
        multiple = self.codec.input_multiple
        flag = "--qalora" if self.precision.qalora else f"--quant_type {self.precision.quant_type}"
        for name in sorted(self.quantized):
            _, inputs = self.matrix_shape(name)
            if inputs % multiple:
                raise UsageError(
                    f"{flag} needs layer widths that divide by {multiple}, and {name} has {inputs} inputs. "
                    f"Train this model without {flag}."
                )

    @property
    def bytes_per_quantized_weight(self) -> float:
        return (self.source.quantization or self.codec).bytes_per_weight

    @property
    def description(self) -> str:
        """How the quantized weights are held, for the run's summary."""
        source = self.source
        if source.quantization:
            return f"stored in {source.quantization.description}"
        if source.float_format:
            return f"{self.codec.description}, read from {source.float_format.name}"
        return self.codec.description

    @cached_property
    def stored(self) -> StoredTensors:
        """The checkpoint's tensors. The first use downloads them."""
        stored = StoredTensors(self.source)
        needed = [name for name in self.anatomy.shapes if name not in self.anatomy.buffers]
        missing = [name for name in needed if stored.origins.keys().isdisjoint(self.anatomy.names_of(name))]
        if missing:
            raise UsageError(
                f"{self.source.name} lacks {len(missing)} tensors of a causal language model, such as {missing[0]}. "
                "Check that its config.json belongs to its weights."
            )
        return stored

    @cached_property
    def units(self) -> dict[str, list[str]]:
        """Each unit's tensors, without the buffers that the model computes for itself."""
        computed = self.anatomy.buffers - self.stored.origins.keys()
        return {unit: [name for name in names if name not in computed] for unit, names in self.anatomy.units.items()}

    def identity(self, every_byte: bool = False) -> BaseIdentity:
        """What tells this base from another. Ask for `every_byte` once the weights are read, when it costs nothing."""
        checksum = self.stored.checksum() if every_byte else None
        return BaseIdentity(self.source.settings, self.stored.fingerprint, checksum)

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if self.anatomy.needs_float32(name, self.precision.dtype) else self.precision.dtype

    def original(self, name: str) -> Tensor:
        """A tensor that no codec holds, in the type that it is stored in, or dequantized to the compute type."""
        if name in self.replacements:
            return self._fitted(name, self.replacements[name]).clone()
        stored_as = next(other for other in self.anatomy.names_of(name) if other in self.stored.origins)
        stored = self.stored.read(stored_as)
        if self.source.quantization and _is_quantized(stored):
            return self._fitted(name, self.source.quantization.dequantize(stored, self.dtype_of(name)))
        return self._fitted(name, stored["weight"])

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """The outputs and inputs of a linear layer's weight, or of each expert of a stack."""
        if name in self.anatomy.stacks:
            _, outputs, inputs, _ = self.anatomy.stacks[name]
        else:
            outputs, inputs = self.anatomy.linears[name.removesuffix(".weight")]
        return outputs, inputs

    def encoded(self, name: str, device: torch.device) -> tuple[Codec, Encoded]:
        """One of the `quantized` weights. A stack's tensors have an entry for each of its matrices."""
        if name in self.anatomy.stacks:
            return stack([self._encoded_expert(stored, device) for stored in self._stored_experts(name)])
        stored = self.stored.read(name)
        if _is_quantized(stored):
            return self._as_stored(stored, device)
        weight = self._fitted(name, stored.pop("weight"))
        if name in self.anatomy.transposed:
            weight = weight.T
        codec = Dense() if self.source.quantization else self.codec
        return self._encode(codec, weight, device)

    def quantized_stack(self, name: str, device: torch.device) -> QuantizedStack:
        experts, outputs, inputs, _ = self.anatomy.stacks[name]
        held = QuantizedStack(experts, outputs, inputs, self.precision.dtype)
        held.hold(*self.encoded(name, device))
        return held

    def _stored_experts(self, name: str) -> Iterable[Encoded]:
        """The matrices of a stack, each as (outputs, inputs) if it is stored in floating point."""
        origin = self.stored.origins.get(name)
        if origin and self.source.quantization and origin.expert_matrices():
            return map(self.stored.read_stored, origin.expert_matrices())
        stored = self.stored.read(name)
        if _is_quantized(stored):
            raise UsageError(f"{self.source.name} stores {name} quantized in one piece. Use the unquantized model.")
        weights = self._fitted(name, stored["weight"])
        if self.anatomy.stacks[name].is_transposed:
            weights = weights.mT
        return ({"weight": matrix} for matrix in weights)

    def _encoded_expert(self, stored: Encoded, device: torch.device) -> tuple[Codec, Encoded]:
        if _is_quantized(stored):
            return self._as_stored(stored, device)
        # bitsandbytes leaves stacked experts in floating point, even in a quantized checkpoint.
        codec = self.codec if self.precision.quantizes_experts else Dense()
        return self._encode(codec, stored["weight"], device)

    def _as_stored(self, stored: Encoded, device: torch.device) -> tuple[Codec, Encoded]:
        assert self.source.quantization
        return self.source.quantization.read({suffix: tensor.to(device) for suffix, tensor in stored.items()})

    def _encode(self, codec: Codec, weight: Tensor, device: torch.device) -> tuple[Codec, Encoded]:
        return codec, codec.encode(weight.to(device, self.precision.dtype).contiguous())

    def read(self, name: str, device: torch.device) -> Tensor:
        """The values that the model computes with, in the checkpoint's layout."""
        if name in self.replacements:
            return self.original(name).to(device)
        if name not in self.quantized:
            tensor = self.original(name)
            return tensor.to(device, self.dtype_of(name) if tensor.is_floating_point() else None)
        if name in self.anatomy.stacks:
            return self._read_stack(name, device)
        codec, encoded = self.encoded(name, device)
        weight = codec.decode(encoded, self.matrix_shape(name), self.precision.dtype)
        return weight.T if name in self.anatomy.transposed else weight

    def _read_stack(self, name: str, device: torch.device) -> Tensor:
        held = self.quantized_stack(name, device)
        weights = torch.empty(held.experts, held.outputs, held.inputs, dtype=self.precision.dtype, device=device)
        for expert in range(held.experts):  # bitsandbytes counts a call's weights in 32 bits.
            weights[expert] = held.weights(expert, expert + 1)[0]
        return weights.mT if self.anatomy.stacks[name].is_transposed else weights

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor in the shape that the model needs. The rows of added tokens start at the mean of the others."""
        shape = self.anatomy.shapes[name]
        is_table = name.rpartition(".")[0] in (self.anatomy.embedding, self.anatomy.head)
        if is_table and len(tensor) == self.source.anatomy.vocab_size < shape[0]:
            mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
            added_rows = mean.expand(shape[0] - len(tensor), *shape[1:])
            tensor = torch.cat([tensor, added_rows])
        if tensor.shape != shape:
            raise UsageError(
                f"{name} has the shape {tuple(tensor.shape)}, and {self.source.name}'s config says {tuple(shape)}. "
                "Check that the config, the weights and any adapter belong together."
            )
        return tensor


def _is_quantized(stored: Encoded) -> bool:
    """A weight in floating point is one tensor, and a quantized one has its scales beside it."""
    return len(stored) > 1
