"""The texts that go with an export: its record, its model card, and its summary."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nibbletune import console, model_cards, runs
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation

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
    rows = [["file", "size", "KL", "top-1", "fine-tune kept"]]
    for entry in entries:
        figures = (
            (f"{entry['kl']:.2g}", f"{entry['top1_agreement']:.1%}", f"{entry['kept']:.0%}")
            if "kl" in entry
            else ("-",) * 3
        )
        rows.append([entry["file"], console.size(entry["bytes"]), *figures])
    return rows


def advise(entries: list[dict[str, Any]]) -> None:
    """docs/export.md has the measurements behind this."""
    if low := [entry["type"] for entry in entries if entry["type"] != "lora" and entry.get("kept", 1) < _LOW_SHARE]:
        console.notice(
            f"in {' and '.join(low)}, much of the fine-tune is lost on the built-in texts, so try your own prompts. "
            "More bits help most. For the smallest types, try --imatrix DATA with --merge_into original."
        )


def model_card(name: str, export: dict[str, Any], run: dict[str, Any], chat: ChatFormat, is_merged: bool) -> str:
    merged = {"merged into": f"the {export['merge_into']} weights, as {export['dtype']}"} if is_merged else {}
    facts = merged | model_cards.run_facts(run) | model_cards.figures(export)
    row = Conversation([{"role": "user", "content": "YOUR PROMPT"}])
    prompt = "".join(piece.text for piece in chat.renderer().prompt(row))
    fence = "`" * (1 + max(map(len, re.findall("`+", f"{prompt}``"))))
    serving = "\nIt was trained with thinking off. Start llama-server with `--reasoning off`.\n" * never_thinks(run)
    usage = f"""`kl` and `top1_agreement` compare this model with the trained one on a few built-in texts.
{_gguf_section(export["gguf"])}
## How to prompt it

The trained format is `{chat.settings.prompt_type}`:

{fence}text
{prompt}
{fence}
{serving}{_in_transformers(name, chat) * is_merged}"""
    metadata = {"library_name": "transformers" if is_merged else "gguf"}
    return model_cards.card(name, export["base_model"], metadata, facts, usage)


def _gguf_section(entries: list[dict[str, Any]]) -> str:
    heading, *rows = (f"| {' | '.join(map(model_cards.as_text, row))} |\n" for row in gguf_table(entries))
    return f"\n## GGUF files\n\n{heading}{'|---' * 5}|\n{''.join(rows)}" if rows else ""


def _in_transformers(name: str, chat: ChatFormat) -> str:
    inputs = 'tokenizer("YOUR PROMPT", return_tensors="pt")'
    if chat.settings.prompt_type != "raw" and chat.tokenizer.chat_template:
        turns = '[{"role": "user", "content": "YOUR PROMPT"}]'
        inputs = f'tokenizer.apply_chat_template({turns}, add_generation_prompt=True, return_tensors="pt")'
    return f"""
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {name!r}
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
inputs = {inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=256)[0]))
```
"""


def serving_commands(
    folder: str, entries: list[dict[str, Any]], run: dict[str, Any], chat: ChatFormat
) -> dict[str, str]:
    """For the first model, and for the adapter. The base's GGUF file has the base's template."""
    commands: dict[str, str] = {}
    for entry in entries:
        path, template = (shlex.quote(str(Path(folder, name))) for name in (entry["file"], "chat_template.jinja"))
        if entry["type"] != "lora":
            commands.setdefault("serve it", f"llama-server --model {path} --jinja")
            continue
        prompting = f" --chat-template-file {template}" * bool(chat.tokenizer.chat_template)
        prompting += " --reasoning off" * never_thinks(run)
        commands["serve adapter"] = f"llama-server --model BASE.gguf --lora {path} --jinja{prompting}"
    return commands
