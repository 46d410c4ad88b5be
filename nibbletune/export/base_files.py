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

from nibbletune.base import processor
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer, make_transformers_agree, make_visible, save_tokenizer
from nibbletune.export import decoding
from nibbletune.export.job import ExportJob
from nibbletune.formats import registry
from nibbletune.formats.precision import dtype_name
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError
from nibbletune.sampling.text import stop_ids

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_FILES = (*processor.FILES, "video_preprocessor_config.json")
_PROCESSOR_TEMPLATE = "chat_template.json"
_SAMPLE = " It's  12345, naïve\n\n日本語."


def write(job: ExportJob, folder: Path) -> None:
    _copy(job.source.repository, ["config.json", "generation_config.json", *_PROCESSOR_FILES], folder)
    _edit_config(job, folder)
    _edit_generation_config(job, folder)
    _write_tokenizer(job, folder)
    if job.adapter.max_pixels and job.adapter.record and job.adapter.record.picture_rows:
        _edit_processor(processor.PictureProcessor(job.source, job.adapter.max_pixels).bounds, folder)


def untie(folder: Path) -> None:
    """Say in the export's config that the head has weights of its own."""
    console.notice("the head and the embedding now differ, so the export is untied.")
    config = files.read_json(folder / "config.json")
    config["tie_word_embeddings"] = False
    config.get("text_config", config)["tie_word_embeddings"] = False
    _update(folder / "config.json", config)


def _edit_config(job: ExportJob, folder: Path) -> None:
    """Declare no quantization, and the export's type, its vocabulary and any code of its own."""
    model = job.model
    config = files.read_json(folder / "config.json")
    text_config = config.get("text_config", config)
    for key in registry.CONFIG_KEYS:
        config.pop(key, None)
        text_config.pop(key, None)
    if job.dtype != job.source.dtype:
        _set_dtype(config, job.dtype)
    if model.anatomy.vocab_size != job.source.anatomy.vocab_size:
        text_config["vocab_size"] = model.anatomy.vocab_size
    if model.module.is_remote_code():
        for custom in (model.module, model.module.config):
            if custom._auto_class:
                custom_object_save(custom, folder, config)
    _update(folder / "config.json", config)


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    sections = [value for value in config.values() if isinstance(value, dict)]
    for section in (config, *sections):
        for key in section.keys() & {"dtype", "torch_dtype"}:
            section[key] = dtype_name(dtype)
    if "dtype" not in config:
        config["torch_dtype"] = dtype_name(dtype)


def _edit_processor(bounds: dict[str, Any], folder: Path) -> None:
    """Have servers show the model a picture at the size that it was trained on."""
    for path in filter(Path.exists, (folder / name for name in processor.FILES)):
        config = files.read_json(path)
        is_image_processors_own = path.name == processor.FILES[0]
        settings = config if is_image_processors_own else config.get("image_processor", {})
        settings |= bounds
        if "size" in bounds:  # Qwen's older names for its size, which win over it.
            for name, edge in {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}.items():
                if settings.get(name):
                    settings[name] = bounds["size"][edge]
        _update(path, config)


def _edit_generation_config(job: ExportJob, folder: Path) -> None:
    settings = _with_stops(job.source, stop_ids(job.chat, job.source))
    _update(folder / "generation_config.json", decoding.for_transformers(settings, job.adapter.record))


def _with_stops(source: ModelSource, stop_ids: list[int]) -> dict[str, Any]:
    """The base's generation settings, with an answer ending at these tokens."""
    tokens = {name: getattr(source.text_config, name, None) for name in ("bos_token_id", "pad_token_id")}
    settings = source.generation_config or {name: index for name, index in tokens.items() if index is not None}
    eos = settings.get("eos_token_id")
    base_stop_ids = eos if isinstance(eos, list) else [eos]
    if set(base_stop_ids) == set(stop_ids):
        return settings
    return settings | {"eos_token_id": stop_ids, "_from_model_config": False}


def _write_tokenizer(job: ExportJob, folder: Path) -> None:
    """Save the trained tokenizer: as its original files with edits if possible, and otherwise anew."""
    tokenizer = job.chat.tokenizer
    save_tokenizer(tokenizer, folder)
    if not _replace_with_original_files(job, folder):
        console.notice("the tokenizer's original files were not found, so transformers 4 may not read the export's.")
    make_visible(job.chat.visible_tokens, folder)
    if not make_transformers_agree(tokenizer, Repository(str(folder), job.source.repository.hub)):
        console.notice(
            "for this type of model, AutoTokenizer puts its own rules in place of those in tokenizer.json, and gives "
            "other ids than were trained. Load the export's tokenizer with PreTrainedTokenizerFast."
        )


def _replace_with_original_files(job: ExportJob, folder: Path) -> bool:
    """Try the edited originals in a copy of `folder`, and keep them if they load as the trained tokenizer."""
    tokenizer = job.chat.tokenizer
    run = job.adapter.record
    tokenizer_option = run.config.model.tokenizer if run else None
    follows_tokenizer_json = job.adapter.conventions.follows_tokenizer_json
    with tempfile.TemporaryDirectory() as scratch:
        trial = Path(shutil.copytree(folder, scratch, dirs_exist_ok=True))
        try:
            _restore_original(tokenizer, job.source.tokenizer_home(tokenizer_option), trial)
            restored = load_tokenizer(Repository(scratch, job.source.repository.hub), follows_tokenizer_json)
            if _behaviour(restored) != _behaviour(tokenizer):
                return False
        except UsageError:  # The original has moved, or the base has none.
            return False
        for path in trial.iterdir():
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
    return True


def _restore_original(tokenizer: Any, home: Repository, folder: Path) -> None:
    """Copy the files in `home` over those saved in `folder`, and give them the trained template and added tokens."""
    original = load_tokenizer(home)
    tokenizer_json = folder / "tokenizer.json"
    added_tokens = files.read_json(tokenizer_json)["added_tokens"] if tokenizer_json.exists() else []
    _copy(home, [*_TOKENIZER_FILES, *original.vocab_files_names.values()], folder)
    if not home.file(_TOKENIZER_CONFIG):  # Its class then follows from config.json.
        (folder / _TOKENIZER_CONFIG).write_text("{}")
    config = files.read_json(folder / _TOKENIZER_CONFIG)

    template = tokenizer.chat_template
    has_new_template = template != original.chat_template
    if has_new_template and "chat_template" in config:
        config["chat_template"] = _as_in_config(template)
    if home.file(_PROCESSOR_TEMPLATE) and isinstance(template, str):
        _copy(home, [_PROCESSOR_TEMPLATE], folder)
        if has_new_template:
            _update(folder / _PROCESSOR_TEMPLATE, {"chat_template": template})

    if tokenizer.get_added_vocab() != original.get_added_vocab():
        if added_tokens:
            _update(tokenizer_json, files.read_json(tokenizer_json) | {"added_tokens": added_tokens})
        tokens = tokenizer.added_tokens_decoder
        config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in tokens.items()}
    _update(folder / _TOKENIZER_CONFIG, config)


def _as_in_config(template: str | dict[str, str] | None) -> str | list[dict[str, str]] | None:
    """A chat template as tokenizer_config.json holds it, where several named ones are a list."""
    if isinstance(template, dict):
        return [{"name": name, "template": text} for name, text in template.items()]
    return template


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    """What two tokenizers must share to count as the same."""
    ids = tokenizer.encode(_SAMPLE + _SAMPLE.join(sorted(tokenizer.get_added_vocab())))
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, ids


def _copy(repository: Repository, names: list[str], folder: Path) -> None:
    """Copy those of these files that the repository has."""
    for name in names:
        path = repository.file(name)
        if path:
            shutil.copyfile(path, folder / name)


def _update(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON file. One that already holds this content keeps its bytes."""
    if not path.exists() or files.read_json(path) != content:
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
