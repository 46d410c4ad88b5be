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
from nibbletune.base.frozen import FrozenWeights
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
from nibbletune.runs import comparison
from nibbletune.runs.record import Conventions, PinnedBase, PromptFormat, RunRecord
from nibbletune.runs.stored import list_checkpoints, read_run, read_status

_VARIANTS = ("layer_replication", "alora_invocation_tokens", "use_bdlora")
_EXPERTS, _MIXTRAL_EXPERTS = ".mlp.experts.", ".block_sparse_moe.experts."
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class SavedAdapter:
    def __init__(self, name: str, hub: HubOptions) -> None:
        self.folder, self.hub = _locate(name, hub), hub
        self.record = _read_record(self.folder)
        self.prompt_format = self.record.prompt_format if self.record else PromptFormat()
        self.conventions = self.record.conventions if self.record else Conventions()
        self.config = read_config(self.folder)
        paths = [path for n in (runs.ADAPTER_WEIGHTS, "adapter_model.bin") if (path := self.folder / n).is_file()]
        if not paths:
            raise UsageError(f"{self.folder} has no {runs.ADAPTER_WEIGHTS}. Name a finished run or a checkpoint.")
        self.weights_path = paths[0]
        _refuse_if_damaged(self.weights_path)
        file = TensorFile(self.weights_path)
        self.tensors = {_plain(key): file.read(key) for key in file.names if ".original_module." not in key}
        if not self.tensors:
            raise UsageError(f"{paths[0]} is an empty adapter: the run that wrote it saved nothing. Use a checkpoint.")
        if broken := [key for key, tensor in self.tensors.items() if not tensor.isfinite().all()]:
            raise UsageError(f"{paths[0]} holds NaN or infinity in {broken[0]}. Use an earlier checkpoint.")

    def base_name(self, override: str | None) -> str:
        if not (name := override or self.config.base_model_name_or_path):
            raise UsageError(f"{self.folder} does not name its base. Give it with --base_model.")
        return name

    @property
    def pinned_base(self) -> PinnedBase:
        """Without run.json, PEFT's config may name a commit. Some tools put other words there."""
        if self.record:
            return self.record.pinned_base
        is_commit = re.fullmatch("[0-9a-f]{40}", self.config.revision or "")
        return PinnedBase(self.config.base_model_name_or_path, None, self.config.revision if is_commit else None)

    def open_base(self, override: str | None) -> ModelSource:
        name = self.base_name(override)
        revision = choose_revision(name, self.hub.revision, self.pinned_base)
        source = ModelSource(Repository(name, self.hub, revision))
        return source.fitted_to(adapted_modules(self.tensors))

    def tokenizer(self, source: ModelSource, conventions: Conventions | None = None) -> Any:
        """As it was trained, unless a new run has conventions of its own."""
        has_own = (self.folder / "tokenizer_config.json").is_file()
        home = Repository(str(self.folder), self.hub) if has_own else source.repository
        return load_tokenizer(home, (conventions or self.conventions).follows_tokenizer_json)

    def chat_format(self, source: ModelSource) -> ChatFormat:
        """As it was trained. Another tool's adapter does not list its added tokens: they are those the base lacks."""
        tokenizer, settings = self.tokenizer(source), self.prompt_format
        if not self.record:
            with contextlib.suppress(UsageError):  # A base need not have a tokenizer.
                added = tokenizer.get_added_vocab().keys() - load_tokenizer(source.repository).get_vocab().keys()
                settings = dataclasses.replace(settings, added_tokens=tuple(sorted(added)))
        return ChatFormat(tokenizer, settings)

    def restore_template(self, tokenizer: Any, source: ModelSource) -> None:
        """Take the trained format and system prompt out of the saved template again, so that flags can replace them."""
        if self.prompt_format.prompt_type in ("auto", "chat"):
            remove_defaults(tokenizer, self.prompt_format)
        else:
            with contextlib.suppress(UsageError):  # A base need not have a tokenizer.
                tokenizer.chat_template = load_tokenizer(source.repository).chat_template

    def precision(self) -> Precision:
        """As it was trained. Another tool's adapter does not say, and gets unquantized weights."""
        if not self.record:
            return Precision()
        dtype = getattr(torch, self.record.compute_dtype)
        return Precision.of(self.record.config, dtype, self.record.quantizes_experts)

    def attach_to(
        self, source: ModelSource, precision: Precision, dropout: float = 0.0, narrow_tables: bool = False
    ) -> AdaptedModel:
        """An empty model with this adapter's layers, after checking that the file holds exactly those."""
        anatomy, indices = source.anatomy, self.config.trainable_token_indices or []
        ids = [i for group in indices.values() for i in group] if isinstance(indices, dict) else indices
        replacements = {key: tensor for key, tensor in self.tensors.items() if key in anatomy.shapes}
        rows = [len(replacements.get(f"{table}.weight", ())) for table in (anatomy.embedding, anatomy.head)]
        weights = FrozenWeights(source, precision, max(max(ids, default=-1) + 1, *rows), replacements)
        config = copy.copy(self.config)
        config.lora_dropout = dropout
        model = AdaptedModel(weights, config, narrow_tables)

        expected = {_comparable(key): tensor.shape for key, tensor in adapters.parameters(model.module).items()}
        found = {_comparable(key): tensor.shape for key, tensor in self.tensors.items()}
        stacks = [layer for name in anatomy.stacks if (layer := model.lora_of_stack(name))]
        if sum(isinstance(layer, ParamWrapper) for layer in model.module.modules()) > len(stacks):
            raise UsageError(f"the adapter in {self.folder} adapts parameters that are no experts. Merge it with PEFT.")
        faults = {
            "lacks": [key for key in expected if key not in found],
            "has no place for": [key for key in found if key not in expected and key not in replacements],
            "has another shape in": [key for key, shape in expected.items() if found.get(key, shape) != shape],
        }
        for fault, keys in faults.items():
            if keys:
                raise UsageError(
                    f"the adapter in {self.folder} does not fit {source.name}: it {fault} {len(keys)} tensors, such as "
                    f"{keys[0]}. Check --base_model, and that adapter_config.json belongs to the weights."
                )
        return model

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
        """None too for another tool's adapter, which does not say what it was trained on."""
        found = comparison.differing_base(self.record, weights.identity(every_byte)) if self.record else []
        if not found:
            return None
        return (
            f"{weights.source.name} does not have the weights and config that this adapter was trained on: "
            f"it differs in {found[0]}"
        )


def _read_record(folder: Path) -> RunRecord | None:
    """None for another tool's adapter."""
    run = read_run(folder)
    if run is None:
        return None
    if run.record is None:
        raise UsageError(f"{run.damage} Restore it, or delete it and say with flags how the run was trained.")
    if run.damage:
        console.notice(f"{run.damage} A checkpoint's copy is used.")
    return run.record


def read_config(folder: Path) -> Any:
    settings = files.read_json(folder / runs.ADAPTER_CONFIG)
    _refuse_variants(settings, folder)
    # Tensors that replace the base's are loaded as such, so PEFT need not copy their modules.
    settings |= {"modules_to_save": None, "inference_mode": False, "init_lora_weights": True}
    known = {item.name for item in dataclasses.fields(LoraConfig) if item.init}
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
    config = copy.copy(model.lora_config)
    if config.target_parameters:  # Stock PEFT would refuse to load it. run.json has the true value.
        config.lora_dropout = 0.0
    config.base_model_name_or_path, config.inference_mode = model.source.name, True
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
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.is_dir():
        try:
            wanted = ["adapter_*", "*.json", "*.jinja", "tokenizer.model", "merges.txt", runs.PROBE]
            folder = Path(
                huggingface_hub.snapshot_download(
                    name, allow_patterns=wanted, ignore_patterns="checkpoint-*", **hub.arguments()
                )
            )
        except Exception as error:  # Network errors have no common type.
            raise UsageError(
                f"{name} is neither a folder nor an adapter on the hub ({brief(error)}). Check it."
            ) from None
    if read_status(folder) == "unfinished":
        newest = [f", or name its checkpoint {path}" for path in list_checkpoints(folder).values()][-1:]
        raise UsageError(f"the run in {folder} has not finished. Resume it with the same command{''.join(newest)}.")
    if not (folder / runs.ADAPTER_CONFIG).is_file():
        raise UsageError(f"there is no adapter at {name}. Give --lora_weights a folder with {runs.ADAPTER_CONFIG}.")
    return folder


def _refuse_if_damaged(weights: Path) -> None:
    """A checkpoint has no record of its outputs that would show it, but it has checksums."""
    sums = files.read_json(path) if (path := weights.with_name(runs.CHECKSUMS)).is_file() else {}
    if weights.name in sums and sums[weights.name] != files.checksum(weights):
        raise UsageError(f"{weights} has changed since it was saved. Use another checkpoint, or delete {path.name}.")


def _refuse_variants(settings: dict[str, Any], folder: Path) -> None:
    start = settings.get("init_lora_weights", True)
    used = [key for key, value in settings.items() if value and (key in _VARIANTS or key.endswith("_config"))]
    used = [key for key in used if key not in ("eva_config", "runtime_config")]
    if settings.get("peft_type", "LORA") != "LORA":
        used = [settings["peft_type"]]
    elif start not in _STARTS_THAT_KEEP_THE_BASE:
        used = [f"{start}, which changes the base"]
    if used:
        raise UsageError(
            f"the adapter in {folder} uses {used[0]}, and we read LoRA, DoRA and QA-LoRA. Merge it with PEFT."
        )
