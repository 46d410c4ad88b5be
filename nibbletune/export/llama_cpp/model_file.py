"""A merged model as a GGUF file, in the types that need no search for their scales."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.data.chat import preambles
from nibbletune.data.chat.format import ChatFormat
from nibbletune.export.decoding import Decoding
from nibbletune.export.llama_cpp import layout, tensors
from nibbletune.export.llama_cpp.families import Family
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.llama_cpp.vocabulary import Vocabulary
from nibbletune.export.merge import group_offsets
from nibbletune.export.verify import Reader
from nibbletune.formats import grouped
from nibbletune.io import bars
from nibbletune.io.errors import UsageError
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.runs.record import RunRecord

OWN_TYPES = ("f16", "bf16", "q8_0", "q4_1")  # We write these. The others come from llama-quantize.
_ALWAYS_FLOAT32 = ("ffn_gate_inp", "ssm_conv1d")  # As llama.cpp's kernels want them.
_BLOCK = 32  # The weights that share a scale in Q8_0 and Q4_1.
_CPU = torch.device("cpu")


class ModelFile:
    """Writes a merged model as GGUF, and reads it back. Creating one refuses what cannot be written."""

    def __init__(self, family: Family, model: AdaptedModel, tokenizer_folder: Path, device: torch.device) -> None:
        self.family = family
        self.model = model
        self.weights = model.weights
        self.shapes = model.anatomy.shapes
        self.device = device
        self.places = layout.places(family, model.anatomy)
        self.vocabulary = Vocabulary(tokenizer_folder, model.anatomy.vocab_size)

    def write(self, path: Path, kind: str, merged: FrozenWeights, chat: ChatFormat, run: RunRecord | None) -> None:
        writer = gguf.GGUFWriter(path, self.family.name)
        # Not `add_name`: llama.cpp changes how it tokenizes if that has "phi3" in it, among other words.
        writer.add_basename(path.name.rsplit(".", 2)[0])
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(self.model.anatomy.vocab_size)
        self.family.write_settings(writer)
        self._write_prompting(writer, chat, run)
        self._write_decoding(writer, run)
        self._write_tensors(writer, kind, merged)

    def reader(self, path: Path, merged: FrozenWeights) -> Reader:
        """The file's tensors under transformers' names, to measure it."""
        stored = tensors.StoredTensors(path)

        def read(name: str) -> Tensor:
            if name not in self.places:
                return merged.read(name, _CPU)
            tensor = torch.empty(self.shapes[name])
            for place in self.places[merged.anatomy.tied.get(name, name)]:
                place.put_back(stored.read(place.name), tensor)
            return tensor

        return read

    def refuse_inexact_q4_1(self) -> None:
        """We write Q4_1 only where it keeps the 4-bit codes that were trained on."""
        obstacle = self._obstacle_to_q4_1()
        if obstacle:
            raise UsageError(
                f"--gguf q4_1 cannot keep the codes unchanged: {obstacle}. "
                "Export the exact 16-bit merge, with --gguf f16 if you like, or q4_k_m, which quantizes it anew."
            )

    def _write_prompting(self, writer: gguf.GGUFWriter, chat: ChatFormat, run: RunRecord | None) -> None:
        """The vocabulary and the chat templates."""
        prompting = Prompting.of(chat)
        self.vocabulary.write(writer, chat.tokenizer, chat.stop_ids(), prompting)
        templates = chat.tokenizer.chat_template
        if not templates:
            return
        if not isinstance(templates, dict):
            templates = {"default": templates}
        # llama-server turns thinking on unasked, over the template's default.
        preamble = preambles.NEVER_THINKING if run and run.never_thinks else ""
        writer.add_chat_template(
            [{"name": name, "template": prompting.template(preamble + text)} for name, text in templates.items()]
        )

    def _write_decoding(self, writer: gguf.GGUFWriter, run: RunRecord | None) -> None:
        decoding = Decoding.of(self.model.source.generation_config, run)
        writer.add_sampling_temp(decoding.temperature)
        writer.add_sampling_top_k(decoding.top_k)
        writer.add_sampling_top_p(decoding.top_p)
        writer.add_sampling_min_p(decoding.min_p)
        writer.add_sampling_penalty_repeat(decoding.repetition_penalty)

    def _write_tensors(self, writer: gguf.GGUFWriter, kind: str, merged: FrozenWeights) -> None:
        names = [name for name in self.places if name not in merged.anatomy.tied]
        listing: tensors.Listing = {}
        for name in names:
            for place in self.places[name]:
                shape = place.take(torch.empty(self.shapes[name], device="meta")).shape
                listing[place.name] = (shape, self._type_of(name, place, shape, kind))
        rope_factors = self.family.rope_factors()
        if rope_factors is not None:
            listing["rope_freqs.weight"] = (torch.Size(rope_factors.shape), Type.F32)

        def contents() -> Iterator[np.ndarray]:
            for name in bars.over(names, "Writing the GGUF file"):
                tensor = merged.read(name, _CPU)
                for place in self.places[name]:
                    _, tensor_type = listing[place.name]
                    if tensor_type == Type.Q4_1:
                        yield self._q4_1_blocks(name)[place.rows].numpy()
                    else:
                        yield gguf.quantize(place.take(tensor).numpy(), tensor_type)
            if rope_factors is not None:
                yield rope_factors

        tensors.write(writer, listing, contents())

    def _type_of(self, name: str, place: layout.Place, shape: torch.Size, kind: str) -> Type:
        """The type of one tensor, in a file of this kind."""
        if len(shape) == 1 or any(word in place.name for word in _ALWAYS_FLOAT32):
            return Type.F32
        if kind == "q4_1":
            return Type.Q4_1 if name in self.weights.quantized else Type.F16
        if kind == "q8_0" and shape[-1] % _BLOCK:
            return Type.F16
        return Type[kind.upper()]

    def _obstacle_to_q4_1(self) -> str | None:
        quantization = self.model.source.quantization
        lora_config = self.model.peft.peft_config[adapters.NAME]
        if not lora_config.use_qalora:
            return "plain LoRA changes every weight by its own amount; only --qalora's update is constant in a group"
        if self.family.has_experts or self.family.has_delta_net:
            return "they are laid out otherwise in this family's files"
        if not (quantization or self.model.precision.qalora):
            return "--merge_into original has no 4-bit codes"
        if quantization and quantization.has_scattered_groups:
            return "an act-order base scatters each group over the row, and Q4_1's groups are neighbours"
        if quantization and quantization.bits != 4:
            return "this base has 8-bit codes"
        if lora_config.qalora_group_size % _BLOCK or (quantization and quantization.group_size % _BLOCK):
            return f"Q4_1's groups of {_BLOCK} would span several of this model's"
        return None

    def _q4_1_blocks(self, name: str) -> Tensor:
        """A merged matrix as the bytes of Q4_1.

        A weight is d * code + m there. With d = scale and m = update - scale * zero, the codes stay as they are.
        """
        codec, encoded = self.weights.encoded(name, self.device)
        if not isinstance(codec, grouped.Grouped) or "group_of_input" in encoded:
            raise UsageError(f"--gguf q4_1 cannot keep {name}, which is not in plain groups. Use --gguf f16.")
        codes = grouped.unpack(encoded["codes"], codec.bits).unflatten(1, (-1, _BLOCK))

        def per_block(values: Tensor) -> Tensor:
            return values.float().repeat_interleave(codes.shape[1] // values.shape[1], dim=1)[..., None]

        scales = per_block(encoded["scales"])
        minimums = -scales * per_block(encoded["zeros"])
        layer = self.model.module_of(name)
        if isinstance(layer, adapters.LoraLayer):
            minimums += per_block(group_offsets(layer))
        half = _BLOCK // 2
        packed = codes[..., :half] | (codes[..., half:] << 4)  # A byte has a code from each half of the block.
        fields = (scales.half().view(torch.uint8), minimums.half().view(torch.uint8), packed)
        return torch.cat(fields, dim=2).flatten(1).cpu()
