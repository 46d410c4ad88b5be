"""Adapters on disk, ours and other tools'. A key too many or too few is an error, where PEFT only warns."""

import contextlib
import copy
import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from peft import LoraConfig
from peft.tuners.lora import ParamWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nibbletune import runs
from nibbletune.base.anatomy import Anatomy
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.processor import open_gallery
from nibbletune.base.repository import Repository, choose_revision
from nibbletune.base.source import ModelSource
from nibbletune.base.tensor_files import TensorFile
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import HubOptions
from nibbletune.data.chat.format import ChatFormat, remove_defaults
from nibbletune.formats.precision import Precision
from nibbletune.io import console, files
from nibbletune.io.errors import Failure, UsageError, brief
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.runs import checksums, comparison
from nibbletune.runs.record import Conventions, PinnedBase, PromptFormat, RunRecord
from nibbletune.runs.stored import list_checkpoints, read_run, read_status

_EXPERTS = ".mlp.experts."
_MIXTRAL_EXPERTS = ".block_sparse_moe.experts."
# PEFT's settings that ask for a variant that we cannot read: these, and most that end in "_config".
_VARIANTS = ("layer_replication", "alora_invocation_tokens", "use_bdlora")
_HARMLESS_CONFIGS = ("eva_config", "runtime_config")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class SavedAdapter:
    """An adapter in a folder or on the hub: its config, its tensors, and the record of its run if it is ours."""

    def __init__(self, name: str, hub: HubOptions) -> None:
        self.hub = hub
        self.folder = _locate(name, hub)
        self.record = _read_record(self.folder)
        self.prompt_format = self.record.prompt_format if self.record else PromptFormat()
        self.conventions = self.record.conventions if self.record else Conventions()
        self.config = read_config(self.folder)
        self.weights_path = _find_weights(self.folder)
        self.tensors = _read_tensors(self.weights_path)

    def base_name(self, override: str | None) -> str:
        name = override or self.config.base_model_name_or_path
        if not name:
            raise UsageError(f"{self.folder} does not name its base. Give it with --base_model.")
        return name

    @property
    def pinned_base(self) -> PinnedBase:
        if self.record:
            return self.record.pinned_base
        # Without run.json, PEFT's config may name a commit. Some tools put other words there.
        is_commit = re.fullmatch("[0-9a-f]{40}", self.config.revision or "")
        commit = self.config.revision if is_commit else None
        return PinnedBase(self.config.base_model_name_or_path, None, commit)

    @property
    def max_pixels(self) -> int | None:
        return self.record.config.prompts.max_pixels if self.record else None

    def open_base(self, override: str | None) -> ModelSource:
        name = self.base_name(override)
        revision = choose_revision(name, self.hub.revision, self.pinned_base)
        source = ModelSource(open_repository(name, self.hub, revision))
        return source.fitted_to(adapted_modules(self.tensors))

    def tokenizer(self, source: ModelSource, conventions: Conventions | None = None) -> Any:
        """The tokenizer as it was trained, unless a new run has conventions of its own."""
        has_tokenizer = (self.folder / "tokenizer_config.json").is_file()
        home = Repository(str(self.folder), self.hub) if has_tokenizer else source.repository
        return load_tokenizer(home, (conventions or self.conventions).follows_tokenizer_json)

    def chat_format(self, source: ModelSource) -> ChatFormat:
        """The format that it was trained with."""
        tokenizer = self.tokenizer(source)
        settings = self.prompt_format
        if not self.record:  # Another tool's adapter does not list its added tokens: they are those the base lacks.
            with contextlib.suppress(UsageError):  # A base need not have a tokenizer.
                added = tokenizer.get_added_vocab().keys() - load_tokenizer(source.repository).get_vocab().keys()
                settings = dataclasses.replace(settings, added_tokens=tuple(sorted(added)))
        return ChatFormat(tokenizer, settings, open_gallery(source, self.max_pixels))

    def restore_template(self, tokenizer: Any, source: ModelSource) -> None:
        """Take the trained format and system prompt out of the saved template again, so that flags can replace them."""
        if self.prompt_format.prompt_type in ("auto", "chat"):
            remove_defaults(tokenizer, self.prompt_format)
        else:
            with contextlib.suppress(UsageError):  # A base need not have a tokenizer.
                tokenizer.chat_template = load_tokenizer(source.repository).chat_template

    def precision(self) -> Precision:
        """The precision that it was trained in. Another tool's adapter does not say, and gets unquantized weights."""
        if not self.record:
            return Precision()
        dtype = getattr(torch, self.record.compute_dtype)
        return Precision.of(self.record.config, dtype, self.record.quantizes_experts)

    def attach_to(
        self, source: ModelSource, precision: Precision, dropout: float = 0.0, narrow_tables: bool = False
    ) -> AdaptedModel:
        """An empty model with this adapter's layers, after checking that the file holds exactly those."""
        replacements = {key: tensor for key, tensor in self.tensors.items() if key in source.anatomy.shapes}
        weights = FrozenWeights(source, precision, self._least_vocab_size(source.anatomy, replacements), replacements)
        config = copy.copy(self.config)
        config.lora_dropout = dropout
        model = AdaptedModel(weights, config, narrow_tables)
        self._refuse_adapted_parameters(model)
        self._refuse_other_tensors(model)
        return model

    def _least_vocab_size(self, anatomy: Anatomy, replacements: dict[str, Tensor]) -> int:
        """The rows that the adapter needs: for its trained tokens, and for any embedding or head that it brings."""
        ids = self.config.trainable_token_indices or []
        if isinstance(ids, dict):  # A list for each table.
            ids = [token for table_ids in ids.values() for token in table_ids]
        rows = [len(replacements.get(f"{table}.weight", ())) for table in (anatomy.embedding, anatomy.head)]
        return max(max(ids, default=-1) + 1, *rows)

    def _refuse_adapted_parameters(self, model: AdaptedModel) -> None:
        """PEFT can adapt any bare parameter, and we run only those of experts."""
        adapted_parameters = sum(isinstance(layer, ParamWrapper) for layer in model.module.modules())
        adapted_stacks = [name for name in model.anatomy.stacks if model.lora_of_stack(name)]
        if adapted_parameters > len(adapted_stacks):
            raise UsageError(f"the adapter in {self.folder} adapts parameters that are no experts. Merge it with PEFT.")

    def _refuse_other_tensors(self, model: AdaptedModel) -> None:
        expected = {_comparable(key): tensor.shape for key, tensor in adapters.parameters(model.module).items()}
        saved = {_comparable(key): tensor.shape for key, tensor in self.tensors.items()}
        faults = {
            "lacks": [key for key in expected if key not in saved],
            "has no place for": [key for key in saved if key not in expected and key not in model.weights.replacements],
            "has another shape in": [key for key in expected if key in saved and saved[key] != expected[key]],
        }
        for fault, keys in faults.items():
            if keys:
                raise UsageError(
                    f"the adapter in {self.folder} does not fit {model.source.name}: it {fault} {len(keys)} tensors, "
                    f"such as {keys[0]}. Check --base_model, and that adapter_config.json belongs to the weights."
                )

    def load_without_base(self, source: ModelSource, precision: Precision, device: torch.device) -> AdaptedModel:
        """A model whose adapter has its values, and whose base stays on disk."""
        model = self.attach_to(source, precision)
        adapters.allocate(model.module, device)
        assign(model.module, self.tensors)
        return model

    def load_into(self, model: AdaptedModel) -> None:
        """Give a loaded model this adapter's values, and say if its base is not the one that they were trained on."""
        assign(model.module, self.tensors)
        mismatch = self.base_mismatch(model.weights, every_byte=True)
        if mismatch:
            console.notice(f"{mismatch}.")

    def base_mismatch(self, weights: FrozenWeights, every_byte: bool = False) -> str | None:
        """A sentence on how this base differs from the one that the adapter was trained on, or None."""
        if not self.record:  # Another tool's adapter does not say what it was trained on.
            return None
        differences = comparison.differing_base(self.record, weights.identity(every_byte))
        if not differences:
            return None
        return (
            f"{weights.source.name} does not have the weights and config that this adapter was trained on: "
            f"it differs in {differences[0]}"
        )


def _read_record(folder: Path) -> RunRecord | None:
    """The record of the run that trained an adapter. Another tool's has none."""
    run = read_run(folder)
    if run is None:
        return None
    if run.record is None:
        raise UsageError(f"{run.damage} Restore it, or delete it and say with flags how the run was trained.")
    if run.damage:
        console.notice(f"{run.damage} A checkpoint's copy is used.")
    return run.record


def _find_weights(folder: Path) -> Path:
    for name in (runs.ADAPTER_WEIGHTS, "adapter_model.bin"):
        if (folder / name).is_file():
            return folder / name
    raise UsageError(f"{folder} has no {runs.ADAPTER_WEIGHTS}. Name a finished run or a checkpoint.")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """An adapter's tensors, under their plain keys."""
    checksums.refuse_if_changed(path)
    file = TensorFile(path)
    tensors = {_plain(key): file.read(key) for key in file.names if ".original_module." not in key}
    if not tensors:
        raise UsageError(f"{path} is an empty adapter: the run that wrote it saved nothing. Use a checkpoint.")
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UsageError(f"{path} holds NaN or infinity in {key}. Use an earlier checkpoint.")
    return tensors


def read_config(folder: Path) -> Any:
    settings = files.read_json(folder / runs.ADAPTER_CONFIG)
    variant = _unreadable_variant(settings)
    if variant is not None:
        raise UsageError(
            f"the adapter in {folder} uses {variant}, and we read LoRA, DoRA and QA-LoRA. Merge it with PEFT."
        )
    # Tensors that replace the base's are loaded as such, so PEFT need not copy their modules.
    settings |= {"modules_to_save": None, "inference_mode": False, "init_lora_weights": True}
    known = {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    try:
        return LoraConfig(**{key: value for key, value in settings.items() if key in known})
    except (TypeError, ValueError) as error:
        raise UsageError(f"{folder / runs.ADAPTER_CONFIG} is invalid: {brief(error)} Restore it.") from None


def adapted_modules(keys: Iterable[str]) -> set[str]:
    """The modules that an adapter's keys need. For Mixtral's experts, which have two names, that is their layer."""
    names = (_plain(key).partition(_MIXTRAL_EXPERTS)[0] for key in keys if ".lora_A" in key)
    return {name.partition(".lora_A")[0].removesuffix(".base_layer") for name in names}


@torch.no_grad()
def assign(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Copy saved values into the trained parameters of a model."""
    values = {_comparable(key): tensor for key, tensor in tensors.items()}
    for key, parameter in adapters.parameters(module).items():
        if not parameter.is_meta:  # A trained bias of a base that stays on disk.
            parameter.copy_(values[_comparable(key)])


def save(model: AdaptedModel, folder: Path) -> None:
    """Write the adapter and read it back. Adapters are replicated, so no rank gathers anything."""
    tensors = {key: value.cpu() for key, value in model.adapter_values.items()}
    if model.source.config.model_type == "mixtral":
        # vLLM knows the experts by the checkpoint's name alone, and skips others in silence. PEFT reads both.
        tensors = {key.replace(_EXPERTS, _MIXTRAL_EXPERTS): value for key, value in tensors.items()}
    with files.staged(folder / runs.ADAPTER_WEIGHTS) as staging:
        save_file(tensors, staging, metadata={"format": "pt"})
        written = load_file(staging)
        if written.keys() != tensors.keys() or not all(torch.equal(written[key], tensors[key]) for key in tensors):
            raise Failure(f"the adapter in {folder} is not finite, or did not read back as written. Check the disk.")
    _save_config(model, folder)


def _save_config(model: AdaptedModel, folder: Path) -> None:
    config = copy.copy(model.lora_config)
    if config.target_parameters:  # PEFT would refuse to load it with dropout. run.json has the true value.
        config.lora_dropout = 0.0
    config.inference_mode = True
    config.base_model_name_or_path = model.source.name
    config.revision = model.source.repository.commit
    files.write_text(folder / runs.ADAPTER_CONFIG, json.dumps(config.to_dict(), indent=2, default=sorted) + "\n")


def _plain(key: str) -> str:
    """A key without the wrappers that PEFT's versions and torch.compile put into it.

    `base_layer` stays where it tells one adapter of a layer's experts from the other.
    """
    key = re.sub(r"(^|(?<=\.))(_orig_mod|base_layer(?!\.lora_)|modules_to_save|default)\.", "", key)
    return key.removeprefix(adapters.KEY_PREFIX).replace("magnitude_vector.weight", "magnitude_vector")


def _comparable(key: str) -> str:
    """A plain key that is also the same under both names of Mixtral's experts."""
    return _plain(key).replace(_MIXTRAL_EXPERTS, _EXPERTS) if ".lora_" in key else _plain(key)


def _locate(name: str, hub: HubOptions) -> Path:
    """The folder of a finished adapter, downloaded if need be."""
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.is_dir():
        folder = _download(name, hub)
    if read_status(folder) == "unfinished":
        advice = "Resume it with the same command"
        checkpoints = list(list_checkpoints(folder).values())
        if checkpoints:
            advice += f", or name its checkpoint {checkpoints[-1]}"
        raise UsageError(f"the run in {folder} has not finished. {advice}.")
    if not (folder / runs.ADAPTER_CONFIG).is_file():
        raise UsageError(f"there is no adapter at {name}. Give --lora_weights a folder with {runs.ADAPTER_CONFIG}.")
    return folder


def _download(name: str, hub: HubOptions) -> Path:
    wanted = ["adapter_*", "*.json", "*.jinja", "tokenizer.model", "merges.txt", runs.PROBE]
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=wanted, ignore_patterns="checkpoint-*", **hub.arguments()
        )
    except Exception as error:  # Network errors have no common type.
        raise UsageError(f"{name} is neither a folder nor an adapter on the hub ({brief(error)}). Check it.") from None
    return Path(folder)


def _unreadable_variant(settings: dict[str, Any]) -> str | None:
    """The method or the setting in PEFT's config that we cannot read, if any."""
    peft_type = settings.get("peft_type", "LORA")
    if peft_type != "LORA":
        return str(peft_type)
    init = settings.get("init_lora_weights", True)
    if init not in _INITS_THAT_KEEP_THE_BASE:
        return f"{init}, which changes the base"
    for key, value in settings.items():
        is_variant = key in _VARIANTS or (key.endswith("_config") and key not in _HARMLESS_CONFIGS)
        if is_variant and value:
            return key
    return None
