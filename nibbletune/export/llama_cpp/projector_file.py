"""llama.cpp's projector file, which holds a vision tower and what maps its features into the text model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from nibbletune.base import skeletons
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.families import Unsupported
from nibbletune.base.skeletons import View
from nibbletune.base.source import ModelSource
from nibbletune.base.stored import StoredTensors
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp import picture_prompts, tensors
from nibbletune.export.llama_cpp.towers import TOWERS
from nibbletune.formats.precision import Precision
from nibbletune.io import bars, console
from nibbletune.io.errors import UsageError, brief

_ALWAYS_FLOAT32 = ("v.position_embd", "v.patch_embd")  # The first is added to activations, and both are small.
_CPU = torch.device("cpu")


class ProjectorFile:
    """Writes the merged model's tower in f16. Creating one may raise Unsupported."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        """`folder` has the export's processor files already, with the sizes that the run was trained at."""
        # llama.cpp and other programs know such a file by the start of its name.
        self.path = folder / f"mmproj-{job.destination.folder.name}.f16.gguf"
        config = job.source.config
        if config.model_type not in TOWERS:
            raise Unsupported(f"{config.model_type} models")
        try:
            image_processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except OSError:
            raise Unsupported("a model without preprocessor_config.json") from None
        except (ImportError, ValueError) as error:
            raise Unsupported(f"a model whose image processor does not load ({brief(error)})") from None
        self.tower = TOWERS[config.model_type](config, image_processor, job.chat.tokenizer.get_vocab())

        base = _with_towers(job.source)
        self.names = self.tower.tensor_names(base.anatomy)
        if not StoredTensors(base).origins.keys() >= set(self.names):
            raise Unsupported("a model without its tower's weights")
        self.listing: tensors.Listing = {}
        for name in self.names:
            empty = torch.empty(job.model.anatomy.shapes.get(name, base.anatomy.shapes[name]), device="meta")
            for file_name, tensor in self.tower.converted(name, empty).items():
                is_halved = tensor.ndim == 2 and not file_name.startswith(_ALWAYS_FLOAT32)
                self.listing[file_name] = (tensor.shape, Type.F16 if is_halved else Type.F32)

    @classmethod
    def if_possible(cls, job: ExportJob, folder: Path) -> "ProjectorFile | None":
        """None for a text model. A tower that cannot be written gets a notice, or a refusal if the run needs it."""
        source = job.source
        if source.text_config is source.config:
            return None
        try:
            return cls(job, folder)
        except Unsupported as unsupported:
            reason = f"we write no projector file for {unsupported}"
        if has_trained_on_pictures(job):
            raise UsageError(
                f"this run trained on pictures, and {reason}, so llama.cpp could not see them. Export without --gguf. "
                "convert_hf_to_gguf.py in llama.cpp's repository may then write one, with --mmproj."
            )
        towers = skeletons.towers_of(_with_towers(source).skeleton())
        if towers:
            console.notice(f"a GGUF file holds the text model alone, without its {' and '.join(towers)}: {reason}.")
        return None

    def note_differences(self, tokenizer: Any) -> None:
        """Say how llama.cpp's view of a picture differs from the one that was trained."""
        console.notice(f"llama.cpp b9222 {self.tower.difference}, so try your own pictures there.")
        if not picture_prompts.writes_lead(self.tower.placeholder, tokenizer):
            console.notice(
                "llama.cpp puts an empty line before a picture, and training did not, so some answers will differ. "
                f"To avoid that, train with a chat template that writes one before {self.tower.placeholder.text}."
            )

    def flags(self, location: str) -> list[str]:
        """llama-server's flags, for the file at this location."""
        return ["--mmproj", location, *self.tower.flags]

    def write(self, merged: FrozenWeights) -> None:
        weights = FrozenWeights(_with_towers(merged.source), Precision())

        def contents() -> Iterator[np.ndarray]:
            for name in bars.over(self.names, "Writing the projector file"):
                for file_name, tensor in self.tower.converted(name, weights.read(name, _CPU)).items():
                    _, tensor_type = self.listing[file_name]
                    yield gguf.quantize(tensor.numpy(), tensor_type)

        writer = gguf.GGUFWriter(self.path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.MMPROJ])
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.tower.write_settings(writer)
        tensors.write(writer, self.listing, contents())


def has_trained_on_pictures(job: ExportJob) -> bool:
    run = job.adapter.record
    return run is not None and run.picture_rows > 0


def _with_towers(source: ModelSource) -> ModelSource:
    return ModelSource(source.repository, View.WHOLE)
