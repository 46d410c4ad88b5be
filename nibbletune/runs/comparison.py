"""How two runs differ, in words that complete "it differs in ..."."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any

from nibbletune.config.options import TrainConfig
from nibbletune.io import files
from nibbletune.runs.record import BaseIdentity, RunRecord

_CONFIG_KEYS_SHOWN = 3


def differences(before: RunRecord, now: RunRecord, options: Iterable[str] | None = None) -> list[str]:
    """How two runs differ in data, base and `options`. By default, those are the options that a resume must keep."""
    found = differing_options(before.config, now.config, options)
    if before.data_fingerprint != now.data_fingerprint:
        found.append("the tokenized data")
    if before.start_fingerprint != now.start_fingerprint:
        found.append("the adapter in --lora_weights")
    teachers = {before.teacher_fingerprint, now.teacher_fingerprint} - {None}  # A new job's has none yet.
    if len(teachers) > 1:
        found.append("the teacher's weights")
    if before.compute_dtype != now.compute_dtype:
        found.append("the compute type (--bf16, --fp16)")
    return found + differing_base(before, now.base)


def differing_options(before: TrainConfig, now: TrainConfig, names: Iterable[str] | None = None) -> list[str]:
    old = before.as_dict()
    new = now.as_dict()
    return [
        f"--{name} ({_shown(old[name])} against {_shown(new[name])})"
        for name in names or TrainConfig.defining_options()
        if not _are_equal(old[name], new[name])
    ]


def differing_base(run: RunRecord, base: BaseIdentity) -> list[str]:
    """Only what is known of both bases is compared."""
    found = []
    hashes = (run.base_fingerprint, base.fingerprint), (run.base_checksum, base.checksum)
    if any(old and new and old != new for old, new in hashes):
        found.append("the base model's weights")
    if run.base_config and base.config:
        is_same_library = run.versions.get("transformers") == metadata.version("transformers")
        found += _differing_config(run.base_config, base.config, is_same_library)[:_CONFIG_KEYS_SHOWN]
    return found


def _differing_config(old: dict[str, Any], new: dict[str, Any], is_same_library: bool) -> list[str]:
    # Versions of transformers differ in a config's keys.
    keys = old.keys() | new.keys() if is_same_library else old.keys() & new.keys()
    return [
        f"the base model's config ({key}: {_shown(old.get(key))} against {_shown(new.get(key))})"
        for key in sorted(keys)
        if not _are_equal(old.get(key), new.get(key))
    ]


def _are_equal(first: Any, second: Any) -> bool:
    """As they would be stored, where a tuple is a list."""
    return files.digest(first) == files.digest(second)


def _shown(value: Any) -> str:
    return str(value)[:60]
