"""run.json and export.json, typed. A field is a key of the file; `migrations.py` brings older files up to date."""

import datetime
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import metadata
from typing import Any, Literal, NamedTuple, Self

import msgspec

from nibbletune import __version__
from nibbletune.config.options import TrainConfig

FORMAT_VERSION = 2

Status = Literal["unfinished", "finished", "checkpoint", "evaluated"]

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "datasets")
# No default could stand in for these options of a run.
_ESSENTIAL_OPTIONS = (
    *("base_model", "bits", "quant_type", "double_quant", "qalora"),
    *("data_path", "prompt_type", "system_prompt"),
)


def installed_versions() -> dict[str, str]:
    return {"nibbletune": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Conventions:
    """How a run treats its data where no option says. Whatever resumes, evaluates or exports it does the same."""

    follows_tokenizer_json: bool = True  # False tokenizes by the rules of transformers' tokenizer class.
    splits_by_prompt: bool = True  # False holds rows out one by one, even if they share a prompt.
    limits_by_sample: bool = True  # False makes --max_train_samples and --max_eval_samples take the first rows.
    asks_about_rows: bool = True  # False trains on what can be made of an unclear row, where True stops and asks.
    reads_pictures: bool = True  # False takes a row with a picture for a bad one.
    metric_columns: tuple[str, ...] = ()  # A user's function has asked for these, so they need not be trained.


@dataclass(frozen=True)
class PromptFormat:
    """How a model is prompted, beside its tokenizer."""

    prompt_type: str = "auto"
    system_prompt: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    day: datetime.date = field(default_factory=datetime.date.today)  # For a template that writes the date.
    stop_ids: tuple[int, ...] = ()  # Those that the run was trained with.
    added_tokens: tuple[str, ...] = ()  # The user's own, which are tokens wherever a text has them.


class BaseIdentity(NamedTuple):
    """What tells one base model from another. A field is None where it is not known."""

    config: dict[str, Any] | None
    fingerprint: str | None  # Of the first values of each tensor.
    checksum: str | None  # Of every byte.


class PinnedBase(NamedTuple):
    """The commit of a hub model that an adapter was trained on."""

    name: str | None
    revision: str | None  # As --revision named it.
    commit: str | None


@dataclass(frozen=True, kw_only=True)
class Record:
    """What runs and exports both record: how to prompt the model."""

    format_version: int = FORMAT_VERSION
    options: dict[str, Any]  # By the names of their flags. An export has only `system_prompt`.
    conventions: Conventions = Conventions()
    versions: dict[str, str] = field(default_factory=dict)
    prompt_type: str
    template_variables: dict[str, Any]
    template_date: datetime.date
    added_tokens: tuple[str, ...]

    def _require_options(self, *names: str) -> None:
        for name in names:
            if name not in self.options:
                raise ValueError(f"it lacks options.{name}")

    @property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat(
            prompt_type=self.prompt_type,
            system_prompt=self.options["system_prompt"],
            variables=self.template_variables,
            day=self.template_date,
            added_tokens=self.added_tokens,
        )

    def as_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


@dataclass(frozen=True, kw_only=True)
class ExportRecord(Record):
    """export.json, without the measurements that follow these fields in it."""

    base_model: str
    merge_into: str
    dtype: str
    files: tuple[str, ...]

    def __post_init__(self) -> None:
        self._require_options("system_prompt")


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """run.json, of a run folder or of a checkpoint. A field is None where it is not known."""

    status: Status
    world_size: int = 1

    # The base, and how it was held.
    compute_dtype: str
    quantizes_experts: bool
    auto_class: str = "AutoModelForCausalLM"
    base_is_gguf: bool = False
    base_revision: str | None = None
    base_config: dict[str, Any] | None = None
    base_fingerprint: str | None = None
    base_checksum: str | None = None
    start_fingerprint: str | None = None  # Of the adapter in --lora_weights.
    teacher_fingerprint: str | None = None

    # The data.
    data_fingerprint: str
    eval_fingerprint: str | None = None
    training_examples: int
    longest_example: int | None = None
    answer_tokens: int | None = None  # Nine in ten answers are no longer.
    thinking_rows: int  # Trained with the template's thinking switch on.
    reasoning_rows: int
    picture_rows: int = 0  # Of the training data, those with a picture.
    stop_token_ids: tuple[int, ...] = ()
    bos: str = ""
    requests_key: str | None = None  # Under which the cache has some of its prompts, for the export's check.
    misread_features: tuple[str, ...] = ()  # Rows with these are tokenized otherwise now than the run had them.

    # The training.
    fast_path: tuple[str, ...] = ()
    plan: dict[str, Any] = field(default_factory=dict)
    estimated_memory_bytes: dict[str, int] = field(default_factory=dict)
    tokenizer_files: tuple[str, ...] = ()
    wandb_id: str | None = None
    finished_steps: int = 0  # Of the adapter that lies in the folder while the run is trained further.
    results: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._require_options(*_ESSENTIAL_OPTIONS)

    @cached_property
    def config(self) -> TrainConfig:
        """The options, with defaults for any that the record lacks."""
        return TrainConfig.of(**self.known_options())

    def known_options(self) -> dict[str, Any]:
        """The recorded options that finetune.py has, with the types that it gives them."""
        declared = TrainConfig.declared()
        known = {name: value for name, value in self.options.items() if name in declared}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}

    @property
    def prompt_format(self) -> PromptFormat:
        return replace(super().prompt_format, stop_ids=self.stop_token_ids)

    @property
    def pinned_base(self) -> PinnedBase:
        return PinnedBase(self.config.model.base_model, self.config.hub.revision, self.base_revision)

    @property
    def base(self) -> BaseIdentity:
        return BaseIdentity(self.base_config, self.base_fingerprint, self.base_checksum)

    def with_base(self, base: BaseIdentity) -> Self:
        return replace(self, base_config=base.config, base_fingerprint=base.fingerprint, base_checksum=base.checksum)

    @property
    def never_thinks(self) -> bool:
        """Whether every row was trained with the template's thinking switch off."""
        return self.template_variables.get("enable_thinking") is False and not self.thinking_rows
