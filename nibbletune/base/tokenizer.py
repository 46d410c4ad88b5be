"""Loading and saving a tokenizer. Its ids are those of tokenizer.json, which is what servers read.

transformers' tokenizer classes take only the vocabulary from that file, and put their own rules around it.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from nibbletune.base.repository import Repository
from nibbletune.io import files
from nibbletune.io.errors import UsageError, brief

_FILE = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_MODEL_SETTINGS = ("byte_fallback", "ignore_merges", "dropout")


def load_tokenizer(repository: Repository, follows_file: bool = True) -> Any:
    """A tokenizer with the rules of tokenizer.json. With `follows_file` off, it is the one that transformers builds."""
    name = repository.name
    try:
        tokenizer = AutoTokenizer.from_pretrained(repository.location, **repository.arguments())
        is_rebuilt = isinstance(tokenizer, TokenizersBackend) and type(tokenizer) is not TokenizersBackend
        if follows_file and is_rebuilt and (repository.folder / _FILE).is_file():
            _apply_file_rules(tokenizer.backend_tokenizer, repository.folder / _FILE)
    except Exception as error:  # The Rust library raises plain Exception.
        raise UsageError(f"cannot load a tokenizer from {name}: {brief(error)} Name one with --tokenizer.") from None
    if tokenizer.eos_token is None or not tokenizer("a", add_special_tokens=False).input_ids:
        raise UsageError(f"{name} has no usable tokenizer with an end-of-text token. Name one with --tokenizer.")
    tokenizer.name_or_path = str(repository.folder)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save it with its original splitting rule, which other programs need, whichever rule is in use."""
    tokenizer.save_pretrained(folder)
    saved = folder / _FILE
    original = Path(tokenizer.name_or_path, _FILE)
    if not (original.is_file() and saved.is_file()):
        return
    rule = files.read_json(original).get("pre_tokenizer")
    content = files.read_json(saved)
    if "ByteLevel" in json.dumps(rule) and rule != content["pre_tokenizer"]:
        content["pre_tokenizer"] = rule
        saved.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def make_visible(tokens: list[str], folder: Path) -> None:
    """Mark these as plain added tokens in a saved tokenizer. Servers leave special ones out of their answers."""
    if not tokens:
        return
    for name in (_FILE, _CONFIG, "special_tokens_map.json"):
        path = folder / name
        if not path.is_file():
            continue
        content = files.read_json(path)
        for entry in (*content.get("added_tokens", ()), *content.get("added_tokens_decoder", {}).values()):
            if entry["content"] in tokens:
                entry["special"] = False
        for key in _SPECIAL_LISTS:
            if isinstance(content.get(key), list):
                content[key] = [entry for entry in content[key] if _content(entry) not in tokens]
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")


def make_transformers_agree(tokenizer: Any, saved: Repository) -> bool:
    """If the saved class has other rules, name the one that reads the file as it is. False if that does not help."""
    if not isinstance(tokenizer, TokenizersBackend) or _transformers_agrees(tokenizer, saved):
        return True
    settings = files.read_json(saved.folder / _CONFIG)
    # The class had these as its defaults. Version 4 would add token types, which a causal model refuses.
    implied = tokenizer.special_tokens_map | {"model_input_names": ["input_ids", "attention_mask"]}
    files.write_json(saved.folder / _CONFIG, implied | settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return _transformers_agrees(tokenizer, saved)


def _transformers_agrees(tokenizer: Any, saved: Repository) -> bool:
    return _rules(load_tokenizer(saved, follows_file=False)) == _rules(tokenizer)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _apply_file_rules(backend: Any, path: Path) -> None:
    from_file = tokenizers.Tokenizer.from_file(str(path))
    backend.model = from_file.model
    backend.normalizer = from_file.normalizer
    backend.pre_tokenizer = from_file.pre_tokenizer
    backend.decoder = from_file.decoder or backend.decoder
    # Behind a normalizer that puts a space first, a normalized token is found only after a space.
    for index, token in backend.get_added_tokens_decoder().items():
        if token.special and token.normalized and index not in backend.encode(f"a{token.content}").ids:
            settings = token.__getstate__() | {"normalized": False}
            backend.add_special_tokens([tokenizers.AddedToken(**settings)])


def _rules(tokenizer: Any) -> list[Any]:
    """All that decides the ids, but for the vocabulary."""
    backend = tokenizer.backend_tokenizer
    stages = (backend.normalizer, backend.pre_tokenizer)
    steps = [json.loads(stage.__getstate__()) for stage in stages if stage is not None]
    settings = [getattr(backend.model, name, None) or None for name in _MODEL_SETTINGS]
    return [_flattened(steps), type(backend.model), settings]


def _flattened(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    flat = []
    for step in steps:
        if step["type"] == "Sequence":
            flat += _flattened(step.get("normalizers") or step.get("pretokenizers") or [])
        else:
            flat.append({key: value for key, value in step.items() if key != "trim_offsets"})
    return flat
