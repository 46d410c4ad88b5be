"""Preparing an export: the adapter, its base and the destination are checked before any weight is read."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.source import ModelSource
from nibbletune.config.options import ExportConfig, ExportOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.devices.selection import default_device
from nibbletune.export.destination import Destination
from nibbletune.formats.precision import Precision
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.runs import folders


@dataclass(frozen=True)
class ExportJob:
    """What an export starts from."""

    options: ExportOptions
    device: torch.device
    adapter: SavedAdapter
    source: ModelSource
    chat: ChatFormat
    model: AdaptedModel  # With the adapter's values. The weights to merge into stay on disk.
    trained_weights: FrozenWeights  # The base as training held it.
    dtype: torch.dtype
    destination: Destination

    @property
    def is_faithful(self) -> bool:
        """Whether the export should be the trained model. With --merge_into original, it is another on purpose."""
        return self.options.merge_into == "trained"

    def weight_bytes(self, further_bytes_per_weight: float) -> float:
        """The disk that the merged weights need, with the files for servers."""
        if not self.options.merges:
            return 0
        bytes_per_weight = self.dtype.itemsize + further_bytes_per_weight
        return self.model.anatomy.weight_count * bytes_per_weight + self.model.weights.stored.passthrough_bytes()

    def check_base(self, every_byte: bool) -> None:
        """Refuse a base that the adapter was not trained on. With --verify False, only say so."""
        mismatch = self.adapter.base_mismatch(self.model.weights, every_byte)
        if mismatch and self.options.verify:
            raise UsageError(f"{mismatch}. Restore the base, name it with --base_model, or pass --verify False.")
        if mismatch:
            console.notice(f"{mismatch}.")


def prepare_export(config: ExportConfig) -> ExportJob:
    """Open the adapter and its base, and refuse what cannot be exported."""
    options = config.export
    device = default_device()
    adapter = SavedAdapter(options.lora_weights or str(folders.newest_finished()), config.hub)
    if _is_untrained(adapter):
        raise UsageError(
            f"the adapter in {adapter.folder} is all zeros, so a merge would change nothing. Train it first."
        )
    source = adapter.open_base(options.base_model)
    destination = Destination(options, adapter.folder, source.name)

    chat = adapter.chat_format(source)
    chat.complete_template()
    if not chat.tokenizer.chat_template:
        console.notice("the adapter does not say how to prompt it, so the export gets no chat template.")

    as_trained = _trained_precision(options, adapter, source)
    if options.merge_into == "trained":
        model = adapter.load_without_base(source, as_trained, device)
        trained_weights = model.weights
    else:
        model = adapter.load_without_base(source, Precision(), device)
        trained_weights = adapter.attach_to(source, as_trained).weights
    dtype = getattr(torch, options.dtype) if options.dtype else source.dtype
    return ExportJob(options, device, adapter, source, chat, model, trained_weights, dtype, destination)


def _is_untrained(adapter: SavedAdapter) -> bool:
    """Whether the factors that start at zero are still zero."""
    factors = [tensor for key, tensor in adapter.tensors.items() if "lora_B" in key or "embedding_A" in key]
    return not any(factor.any() for factor in factors)


def _trained_precision(options: ExportOptions, adapter: SavedAdapter, source: ModelSource) -> Precision:
    """How training held the base. Our own runs record that. For another tool's adapter, the flags say."""
    flags = {"bits": options.bits, "quant_type": options.quant_type, "double_quant": options.double_quant}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    precision = replace(adapter.precision(), **given)
    if adapter.record and precision != adapter.precision():
        flag = next(iter(given))
        raise UsageError(f"--{flag} conflicts with how this run was trained. Leave it out; see also --merge_into.")
    if not adapter.record and not source.quantization and "bits" not in given:
        console.notice("another tool made this adapter. If it was trained on a quantized base, say so with --bits.")
    return precision
