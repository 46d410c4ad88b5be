"""The texts that go with an export: its record, its model card, and its summary."""

import re
from dataclasses import asdict
from typing import Any

from nibbletune import console, model_cards, runs
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.model.source import ModelSource

_LOW_SHARE = 0.8  # Of the fine-tune, below which a lossy file gets advice.


def new_record(
    base_name: str, merge_into: str, dtype: str, chat: ChatFormat, conventions: runs.Conventions
) -> dict[str, Any]:
    """For export.json."""
    return {
        "format_version": runs.FORMAT_VERSION,
        "base_model": model_cards.shareable(base_name),
        "merge_into": merge_into,
        "dtype": dtype,
        **chat.settings.for_record(),
        "options": {"system_prompt": chat.settings.system_prompt},
        "conventions": asdict(conventions),
        "versions": runs.versions(),
        "kl": None,
        "top1_agreement": None,
    }


def never_thinks(run: dict[str, Any]) -> bool:
    """Whether every row was trained with the template's thinking switch off."""
    return run.get("template_variables", {}).get("enable_thinking") is False and not run["thinking_rows"]


def gguf_record(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The first file's figures also stand alone."""
    first = entries[0] if entries else {}
    return {"gguf": entries} | {f"gguf_{key}": first[key] for key in ("kl", "top1_agreement") if key in first}


def gguf_table(entries: list[dict[str, Any]]) -> list[list[str]]:
    rows = [["file", "size", "KL", "top-1", "fine-tune kept", "in llama.cpp"]]
    for entry in entries:
        figures, served = ["-"] * 3, "-"
        if "kl" in entry:
            figures = [f"{entry['kl']:.2g}", f"{entry['top1_agreement']:.1%}", f"{entry['kept']:.0%}"]
        if "llama_cpp" in entry:
            served = "same ids, and {same_answers} of {answers} answers".format(**entry["llama_cpp"])
        rows.append([entry["file"], console.size(entry["bytes"]), *figures, served])
    return rows


def advise(entries: list[dict[str, Any]]) -> None:
    """docs/export.md has the measurements behind this."""
    if low := [entry["type"] for entry in entries if entry["type"] != "lora" and entry.get("kept", 1) < _LOW_SHARE]:
        console.notice(
            f"in {' and '.join(low)}, much of the fine-tune is lost on the built-in texts, so try your own prompts. "
            "More bits help most. For the smallest types, try --imatrix DATA with --merge_into original."
        )


def model_card(
    name: str, export: dict[str, Any], run: dict[str, Any], chat: ChatFormat, source: ModelSource, is_merged: bool
) -> str:
    merged = {"merged into": f"the {export['merge_into']} weights, as {export['dtype']}"} if is_merged else {}
    facts = merged | model_cards.run_facts(run) | model_cards.figures(export)
    prompt = chat.prompt_text(Conversation([{"role": "user", "content": "YOUR PROMPT"}]))
    fence = "`" * (1 + max(map(len, re.findall("`+", f"{prompt}``"))))
    serving = "\nIt was trained with thinking off. Start llama-server with `--reasoning off`.\n" * never_thinks(run)
    usage = f"""`kl` and `top1_agreement` compare this model with the trained one on a few built-in texts.
{_gguf_section(export["gguf"])}
## How to prompt it

The trained format is `{chat.settings.prompt_type}`:

{fence}text
{prompt}
{fence}
{serving}{_in_transformers(name, chat, source) * is_merged}"""
    metadata = {"library_name": "transformers" if is_merged else "gguf"}
    return model_cards.card(name, export["base_model"], metadata, facts, usage)


def _gguf_section(entries: list[dict[str, Any]]) -> str:
    heading, *rows = (f"| {' | '.join(map(model_cards.as_text, row))} |\n" for row in gguf_table(entries))
    return f"\n## GGUF files\n\n{heading}{'|---' * 6}|\n{''.join(rows)}" if rows else ""


def _in_transformers(name: str, chat: ChatFormat, source: ModelSource) -> str:
    auto_class = source.auto_class()
    remote_code = model_cards.REMOTE_CODE if source.repository.hub.trust_remote_code else ""
    return f"""
```python
from transformers import {auto_class}, AutoTokenizer

folder = {name!r}  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder{remote_code})
model = {auto_class}.from_pretrained(folder{remote_code})
{model_cards.asking_code(chat.is_served_as_chat, chat.bos)}
```
"""
