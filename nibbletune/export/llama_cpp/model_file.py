"""A merged model as a GGUF file."""

from collections.abc import Collection, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp import layout
from nibbletune.base.llama_cpp.families import Family
from nibbletune.base.llama_cpp.repository import ROPE_FACTORS
from nibbletune.data.chat import preambles
from nibbletune.data.chat.format import ChatFormat
from nibbletune.export.calibration.quantizer import QuantizedWeights, Wanted
from nibbletune.export.decoding import Decoding
from nibbletune.export.llama_cpp import mixes, picture_prompts, tensors
from nibbletune.export.llama_cpp.picture_prompts import Placeholder
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.export.llama_cpp.vocabulary import Vocabulary
from nibbletune.export.merge import group_offsets
from nibbletune.export.streaming import Reader
from nibbletune.formats import ggml, grouped
from nibbletune.formats.ggml import Blocks
from nibbletune.io import bars
from nibbletune.io.errors import UsageError
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.runs.record import RunRecord

EXACT_TYPES = ("f16", "bf16", "q8_0", "q4_1")  # They keep the model as good as whole, and need no data.
OWN_TYPES = (*EXACT_TYPES, *mixes.USUAL_BLOCKS)  # The others come from llama-quantize.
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

    def wanted(self, kind: str, tied: Collection[str]) -> list[Wanted]:
        """The weights that a file of this kind needs quantized with data. It leaves out those that are `tied`."""
        if kind not in mixes.USUAL_BLOCKS:
            return []
        listing = self._listing(kind, tied)
        return [
            Wanted(name, Blocks(listing[place.name][1]), place.columns)
            for name, places in self.places.items()
            for place in places
            if name not in tied and listing[place.name][1] in ggml.TYPES
        ]

    def write(
        self,
        path: Path,
        kind: str,
        merged: FrozenWeights,
        quantized: QuantizedWeights,
        chat: ChatFormat,
        run: RunRecord | None,
        placeholder: Placeholder | None,
    ) -> None:
        """`placeholder` is the template's for a picture, if a projector file goes with this one."""
        writer = gguf.GGUFWriter(path, self.family.name)
        # Not `add_name`: llama.cpp changes how it tokenizes if that has "phi3" in it, among other words.
        writer.add_basename(path.name.rsplit(".", 2)[0])
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(self.model.anatomy.vocab_size)
        self.family.write_settings(writer)
        self._write_prompting(writer, chat, run, placeholder)
        self._write_decoding(writer, run)
        self._write_tensors(writer, kind, merged, quantized)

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

    def _write_prompting(
        self, writer: gguf.GGUFWriter, chat: ChatFormat, run: RunRecord | None, placeholder: Placeholder | None
    ) -> None:
        """The vocabulary and the chat templates."""
        prompting = Prompting.of(chat)
        self.vocabulary.write(writer, chat.tokenizer, chat.stop_ids(), prompting)
        templates = chat.tokenizer.chat_template
        if not templates:
            return
        if not isinstance(templates, dict):
            templates = {"default": templates}
        if placeholder:
            templates = {
                name: picture_prompts.template(text, placeholder, chat.tokenizer) for name, text in templates.items()
            }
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

    def _write_tensors(
        self, writer: gguf.GGUFWriter, kind: str, merged: FrozenWeights, quantized: QuantizedWeights
    ) -> None:
        tied = merged.anatomy.tied
        listing = self._listing(kind, tied)
        rope_factors = self.family.rope_factors()
        if rope_factors is not None:
            listing[ROPE_FACTORS] = (torch.Size(rope_factors.shape), Type.F32)

        def content(name: str, place: layout.Place) -> np.ndarray:
            _, tensor_type = listing[place.name]
            if tensor_type == Type.Q4_1:
                return self._q4_1_blocks(name)[place.rows].numpy()
            if kind in EXACT_TYPES or tensor_type not in ggml.TYPES:
                return gguf.quantize(place.take(merged.read(name, _CPU)).numpy(), tensor_type)
            blocks = Blocks(tensor_type)
            rows = blocks.to_bytes(quantized.get(name, blocks)).unflatten(0, self.shapes[name][:-1])
            return rows[..., place.rows, :].numpy()

        def contents() -> Iterator[np.ndarray]:
            for name in bars.over([name for name in self.places if name not in tied], "Writing the GGUF file"):
                yield from (content(name, place) for place in self.places[name])
            if rope_factors is not None:
                yield rope_factors

        tensors.write(writer, listing, contents())

    def _listing(self, kind: str, tied: Collection[str]) -> tensors.Listing:
        shapes = {
            place.name: place.shape_of(self.shapes[name])
            for name, places in self.places.items()
            for place in places
            if name not in tied
        }
        widths = {
            name: shape[-1]
            for name, shape in shapes.items()
            if len(shape) > 1 and not any(word in name for word in _ALWAYS_FLOAT32)
        }
        types = self._matrix_types(kind, widths)
        return {name: (shape, types.get(name, Type.F32)) for name, shape in shapes.items()}

    def _matrix_types(self, kind: str, widths: dict[str, int]) -> dict[str, Type]:
        if kind == "q4_1":
            with_codes = {place.name for name in self.weights.quantized for place in self.places.get(name, ())}
            return {name: Type.Q4_1 if name in with_codes else Type.F16 for name in widths}
        if kind == "q8_0":
            return {name: Type.F16 if width % _BLOCK else Type.Q8_0 for name, width in widths.items()}
        if kind in EXACT_TYPES:
            return dict.fromkeys(widths, Type[kind.upper()])
        return mixes.block_types(kind, widths, self.family)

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
        codes = grouped.unpack(encoded["codes"], codec.bits)

        def per_block(values: Tensor) -> Tensor:
            return values.float().repeat_interleave(codes.shape[1] // _BLOCK // values.shape[1], dim=1)[..., None]

        scales = per_block(encoded["scales"])
        minimums = -scales * per_block(encoded["zeros"])
        layer = self.model.module_of(name)
        if isinstance(layer, adapters.LoraLayer):
            minimums += per_block(group_offsets(layer))
        blocks = Blocks(Type.Q4_1)
        return blocks.to_bytes({"d": scales.half(), "m": minimums.half()} | blocks.pack(codes)).cpu()
