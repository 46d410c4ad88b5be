"""The export's config, tokenizer and processor files: the base's own, edited only where training changed something.

Saved anew by transformers 5, they would be misread by the many servers that run version 4.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import custom_object_save

from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer, make_transformers_agree, make_visible, save_tokenizer
from nibbletune.data.chat.format import ChatFormat
from nibbletune.export import decoding
from nibbletune.export.job import ExportJob
from nibbletune.formats import registry
from nibbletune.formats.precision import dtype_name
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel
from nibbletune.runs.record import RunRecord
from nibbletune.sampling.text import stop_ids

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_PROCESSOR_TEMPLATE = "chat_template.json"
_SAMPLE = " It's  12345, naïve\n\n日本語."


def write(job: ExportJob, folder: Path) -> None:
    run = job.adapter.record
    _write_configs(job.model, folder, job.dtype, stop_ids(job.chat, job.source), run)
    named = run.config.model.tokenizer if run else None
    _write_tokenizer(job.chat, job.source, named, job.adapter.conventions.follows_tokenizer_json, folder)


def _write_configs(
    model: AdaptedModel, folder: Path, dtype: torch.dtype, stop_ids: list[int], run: RunRecord | None
) -> None:
    source, module = model.source, model.module
    _copy(source.repository, ["config.json", "generation_config.json", *_PROCESSOR_FILES], folder)
    config = files.read_json(folder / "config.json")
    for key in registry.CONFIG_KEYS:
        config.pop(key, None)
        config.get("text_config", config).pop(key, None)
    if dtype != source.dtype:
        for section in (config, *(value for value in config.values() if isinstance(value, dict))):
            section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype_name(dtype))
        if "dtype" not in config:
            config["torch_dtype"] = dtype_name(dtype)
    if model.anatomy.vocab_size != source.anatomy.vocab_size:
        config.get("text_config", config)["vocab_size"] = model.anatomy.vocab_size
    if module.is_remote_code():
        for custom in filter(lambda part: part._auto_class, (module, module.config)):
            custom_object_save(custom, folder, config)
    _update(folder / "config.json", config)
    _update(folder / "generation_config.json", decoding.for_transformers(_with_stops(source, stop_ids), run))


def untie(folder: Path) -> None:
    console.notice("the head and the embedding now differ, so the export is untied.")
    config = files.read_json(folder / "config.json")
    config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = False
    _update(folder / "config.json", config)


def _with_stops(source: ModelSource, stop_ids: list[int]) -> dict[str, Any]:
    tokens = {name: getattr(source.text_config, name, None) for name in ("bos_token_id", "pad_token_id")}
    settings = source.generation_config or {name: index for name, index in tokens.items() if index is not None}
    own = settings.get("eos_token_id")
    if set(own if isinstance(own, list) else [own]) == set(stop_ids):
        return settings
    return settings | {"eos_token_id": stop_ids, "_from_model_config": False}


def _write_tokenizer(
    chat: ChatFormat, source: ModelSource, named: str | None, follows_file: bool, folder: Path
) -> None:
    """`named` is the run's --tokenizer. The original files are used if, edited, they load as the trained tokenizer."""
    tokenizer = chat.tokenizer
    save_tokenizer(tokenizer, folder)
    with tempfile.TemporaryDirectory() as name:
        trial = Path(shutil.copytree(folder, name, dirs_exist_ok=True))
        try:
            _restore_original(tokenizer, source.tokenizer_home(named), trial)
            restored = load_tokenizer(Repository(name, source.repository.hub), follows_file)
            is_same = _behaviour(restored) == _behaviour(tokenizer)
        except UsageError:  # It has moved, or the base has none.
            is_same = False
        if is_same:
            for path in filter(Path.is_file, trial.iterdir()):
                shutil.copyfile(path, folder / path.name)
        else:
            console.notice(
                "the tokenizer's original files were not found, so transformers 4 may not read the export's."
            )
    make_visible(chat.visible_tokens, folder)
    if not make_transformers_agree(tokenizer, Repository(str(folder), source.repository.hub)):
        console.notice(
            "for this type of model, AutoTokenizer puts its own rules in place of those in tokenizer.json, and gives "
            "other ids than were trained. Load the export's tokenizer with PreTrainedTokenizerFast."
        )


def _restore_original(tokenizer: Any, home: Repository, folder: Path) -> None:
    original, saved = load_tokenizer(home), folder / "tokenizer.json"
    added = files.read_json(saved)["added_tokens"] if saved.exists() else []
    _copy(home, [*_TOKENIZER_FILES, *original.vocab_files_names.values()], folder)
    if not home.file(_TOKENIZER_CONFIG):  # Its class then follows from config.json.
        (folder / _TOKENIZER_CONFIG).write_text("{}")
    config = files.read_json(folder / _TOKENIZER_CONFIG)
    if "chat_template" in config and tokenizer.chat_template != original.chat_template:
        config["chat_template"] = template = tokenizer.chat_template
        if isinstance(template, dict):
            config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    if home.file(_PROCESSOR_TEMPLATE) and isinstance(tokenizer.chat_template, str):
        _copy(home, [_PROCESSOR_TEMPLATE], folder)
        if tokenizer.chat_template != original.chat_template:
            _update(folder / _PROCESSOR_TEMPLATE, {"chat_template": tokenizer.chat_template})
    if tokenizer.get_added_vocab() != original.get_added_vocab():
        if added:
            _update(saved, files.read_json(saved) | {"added_tokens": added})
        tokens = tokenizer.added_tokens_decoder
        config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in tokens.items()}
    _update(folder / _TOKENIZER_CONFIG, config)


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    ids = tokenizer.encode(_SAMPLE + _SAMPLE.join(sorted(tokenizer.get_added_vocab())))
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, ids


def _copy(repository: Repository, names: list[str], folder: Path) -> None:
    for name in names:
        if path := repository.file(name):
            shutil.copyfile(path, folder / name)


def _update(path: Path, content: dict[str, Any]) -> None:
    """A file that already holds this keeps its bytes."""
    if not path.exists() or files.read_json(path) != content:
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
