"""From options to an export: the adapter, its base, and a folder that it is safe to write."""

import copy
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibbletune import console, runs
from nibbletune.data.encoder import Encoder
from nibbletune.errors import UsageError
from nibbletune.export import documents, gguf_model
from nibbletune.export.merge import Merge
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.devices import default_device
from nibbletune.model.precision import Precision, dtype_name
from nibbletune.options import ExportOptions


class Job:
    def __init__(self, options: ExportOptions) -> None:
        self.options, self.device = options, default_device()
        self.adapter = adapter = SavedAdapter(options.lora_weights or str(runs.newest_finished()), options)
        if not any(tensor.any() for key, tensor in adapter.tensors.items() if "lora_B" in key or "embedding_A" in key):
            raise UsageError(
                f"the adapter in {adapter.folder} is all zeros, so a merge would change nothing. Train it first."
            )
        self.base = adapter.base(options.base_model)
        source = Path(
            os.path.abspath(adapter.folder if Path(options.lora_weights or ".").exists() else str(options.lora_weights))
        )
        name = f"{source.parent.name}.{source.name}" if source.name.startswith("checkpoint-") else source.name
        self.folder = Path(os.path.realpath(Path(options.output_dir or Path("exports", name)).expanduser()))
        self.shown_folder = options.output_dir or str(Path("exports", name))
        self.check_folder()

        self.dtype = getattr(torch, options.dtype) if options.dtype else self.base.dtype
        self.encoder = Encoder(adapter.tokenizer(self.base), *runs.prompt_format(adapter.record))
        if not self.encoder.tokenizer.chat_template:
            console.notice("the adapter does not say how to prompt it, so the export gets no chat template.")
        self.trained = adapter.on(self.base, self._trained_precision())
        target = adapter.on(self.base, Precision()) if options.merge_into == "original" else self.trained
        self.merge = Merge(adapter, target, self.device)
        self._check_disk()

    def check_folder(self) -> None:
        folder = self.folder
        for what, other in (("base", Path(self.base.name)), ("adapter", self.adapter.folder)):
            if other.exists() and other.resolve().is_relative_to(folder):
                raise UsageError(f"--output_dir {self.shown_folder} would overwrite the {what}. Choose another.")
        if os.path.ismount(folder):
            raise UsageError(
                f"{self.shown_folder} is a mount point, which cannot be replaced. Name a folder inside it."
            )
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            if not (earlier := folder.is_dir() and runs.read_record(folder, runs.EXPORT)):
                raise UsageError(f"{self.shown_folder} exists and is no export. Choose another --output_dir.")
            if not self.options.overwrite_output_dir:
                raise UsageError(
                    f"{self.shown_folder} holds an export. Choose another --output_dir, or pass --overwrite_output_dir."
                )
            if added := sorted({path.name for path in folder.iterdir()} - {*earlier["files"], runs.EXPORT}):
                raise UsageError(f"{self.shown_folder} holds {added[0]}, which no export wrote. Move it away first.")

    def check_base(self) -> None:
        """The first use of the weights, so this downloads them."""
        recorded = self.adapter.record.get("base_fingerprint")
        if recorded and recorded != self.trained.weights.fingerprint():
            difference = f"{self.base.name} does not have the weights that this adapter was trained on"
            if self.options.verify:
                raise UsageError(f"{difference}. Give that base with --base_model, or pass --verify False.")
            console.notice(f"{difference}.")

    def write_configs(self, folder: Path) -> None:
        model = self.merge.lazy.model
        config, generation = copy.deepcopy(model.config), copy.deepcopy(self.base.generation_config)
        config.architectures, config.dtype = [type(model).__name__], self.dtype
        if self.merge.still_tied != self.merge.lazy.twin_of.keys():
            console.notice("the head and the embedding now differ, so the export is untied.")
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        generation.eos_token_id = list(dict.fromkeys([*self.encoder.stop_ids(), *self.base.eos_ids()]))
        generation._from_model_config = False
        config.save_pretrained(folder)
        generation.to_json_file(folder / "generation_config.json")
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config)
            config.save_pretrained(folder)

    def record(self) -> dict[str, Any]:
        """For export.json."""
        return {
            "format_version": runs.FORMAT_VERSION,
            "base_model": documents.shareable(self.base.name),
            "merge_into": self.options.merge_into,
            "dtype": dtype_name(self.dtype),
            "prompt_type": self.encoder.prompt_type,
            "options": {"system_prompt": self.encoder.system_prompt},
            "versions": runs.versions(),
            "kl": None,
            "top1_agreement": None,
        }

    def _trained_precision(self) -> Precision:
        given = {
            n: value for n in ("bits", "quant_type", "double_quant") if (value := getattr(self.options, n)) is not None
        }
        precision = self.adapter.precision()
        if self.adapter.record and replace(precision, **given) != precision:
            raise UsageError(
                f"--{next(iter(given))} conflicts with how this run was trained. Leave it out; see also --merge_into."
            )
        if not self.adapter.record and not self.base.quantization and "bits" not in given:
            console.notice("another tool made this adapter. If it was trained on a quantized base, say so with --bits.")
        return replace(precision, **given)

    def _check_disk(self) -> None:
        lazy, kind = self.merge.lazy, self.options.gguf
        count = sum(shape.numel() for name, shape in lazy.shapes.items() if name not in lazy.twin_of)
        needed = count * (self.dtype.itemsize + (gguf_model.BYTES_PER_WEIGHT[kind] if kind else 0)) + (32 << 20)
        free = shutil.disk_usage(next(path for path in self.folder.parents if path.exists())).free
        if needed > free:
            raise UsageError(
                f"the export needs {console.size(needed)} of disk, and {console.size(free)} is free. "
                "Make room, or choose an --output_dir on another disk."
            )
