"""README.md for a run or an export, with the metadata that the hub reads, and with no path of this machine."""

import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from nibbletune.config import data_list
from nibbletune.io import files
from nibbletune.runs.record import RunRecord

NAME = "README.md"
REMOTE_CODE = ", trust_remote_code=True"
_SEAL_OPENING = "\n<!-- nibbletune "
_GROWING_CODE = """if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))  # The adapter has the rows of the added tokens.
"""
_SETTINGS = (
    "objective beta sft_weight bits quant_type qalora lora_r lora_alpha lora_dropout use_dora use_rslora batch_size "
    "learning_rate cutoff_len seed"
)


def shareable(name: str) -> str:
    """The name without this machine's folders: a local model or file goes by the last part of its path."""
    if data_list.is_list(name):
        return " + ".join(shareable(entry.path) for entry in data_list.parse(name))
    path = Path(name).expanduser()
    is_local = path.is_absolute() or path.exists() or name.startswith(".")
    return path.name if is_local else name


def card(name: str, base: str, metadata: dict[str, Any], facts: dict[str, Any], usage: str) -> str:
    """A card's text: `metadata` as its front matter, `facts` as a table, and then `usage`."""
    common = {"pipeline_tag": "text-generation", "tags": ["nibbletune", "lora"]}
    on_the_hub = {"base_model": "/".join(re.split("[/:]", base)[:2])} if "/" in base else {}  # Without a file's name.
    table = {"base": base} | facts
    rows = "\n".join(f"| {as_text(key)} | {as_text(value)} |" for key, value in table.items())
    return f"""---
{yaml.safe_dump(metadata | common | on_the_hub)}---

# {as_text(name)}

A LoRA fine-tune of {as_text(base)}, made with nibbletune. The base's licence applies.

| | |
|---|---|
{rows}

{usage}"""


def run_facts(run: RunRecord) -> dict[str, Any]:
    data_path = run.config.data.data_path
    data = shareable(data_path) if data_path else "nibbletune's synthetic example"
    teacher = {"teacher": shareable(str(run.config.objective.teacher))} if run.teacher_fingerprint else {}
    return {
        "data": f"{data}, {run.training_examples:,} examples",
        **teacher,
        "settings": ", ".join(
            f"{name}={run.options[name]}" for name in _SETTINGS.split() if run.options.get(name) is not None
        ),
        **figures(run.results),
    }


def figures(record: dict[str, Any]) -> dict[str, str]:
    """A record's measurements and its number of steps, as text."""
    return {key: f"{value:.4g}" for key, value in record.items() if isinstance(value, float) or key == "steps"}


def write_for_run(folder: Path, name: str, run: RunRecord) -> bool:
    """Write a run's card. False if the folder has a README.md that someone wrote or edited, which stays."""
    if (folder / NAME).exists() and not is_untouched(folder / NAME):
        return False
    text = for_run(name, run)
    files.write_text(folder / NAME, text + _seal(text))
    return True


def for_run(name: str, run: RunRecord) -> str:
    base = shareable(run.config.model.base_model)
    bits = run.config.model.bits
    caveat = ""
    if bits < 16:
        caveat = "It was trained on quantized weights, and on others it is a slightly different model.\n\n"
    if run.base_is_gguf:
        export = ["python", "export_hf_checkpoint.py", "--lora_weights", name, "--gguf_adapter"]
        code = f"sh\n{shlex.join(export)}  # Or --gguf q4_k_m, to merge it. Both print how to serve it."
    else:
        asking = asking_code(run.prompt_type != "raw", run.bos, list(run.stop_token_ids))
        code = f"python\n{_loading_code(name, run)}\n{asking}"
    usage = f"""## How to use it

{caveat}```{code}
```

The tokenizer's chat template is the trained prompt format.
"""
    return card(name, base, {"library_name": "peft", "base_model_relation": "adapter"}, run_facts(run), usage)


def asking_code(is_chat: bool, bos: str, stop_ids: list[int] | None = None) -> str:
    """Python that asks `model`, and prints its answer alone. `stop_ids` are for a model that does not know its own."""
    if is_chat:
        prompting = """messages = [{"role": "user", "content": "YOUR PROMPT"}]
# If its training rows had tools, pass tools=[...] too.
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")"""
    elif bos:  # Written out, as in training. Some tokenizers would put a space after their own.
        prompting = f'inputs = tokenizer({bos + "YOUR PROMPT"!r}, add_special_tokens=False, return_tensors="pt")'
    else:
        prompting = 'inputs = tokenizer("YOUR PROMPT", return_tensors="pt")'
    stopping = f", eos_token_id={stop_ids}" if stop_ids else ""
    return f"""
{prompting}
output = model.generate(**inputs, max_new_tokens=256{stopping})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def _loading_code(name: str, run: RunRecord) -> str:
    """Python that loads the base, and then the adapter onto it.

    PEFT's own auto class would build a multimodal base without its towers, where no key of the adapter fits.
    """
    auto_class = run.auto_class
    remote_code = REMOTE_CODE if run.config.hub.trust_remote_code else ""
    growing = _GROWING_CODE if run.added_tokens or run.config.model.tokenizer else ""
    return f"""from peft import PeftConfig, PeftModel
from transformers import {auto_class}, AutoTokenizer

folder = {name!r}  # Or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder{remote_code})
config = PeftConfig.from_pretrained(folder)
base = {auto_class}.from_pretrained(config.base_model_name_or_path, revision=config.revision{remote_code})
{growing}model = PeftModel.from_pretrained(base, folder)"""


def is_untouched(path: Path) -> bool:
    """Whether the file is a card as we wrote it: one that ends in the seal of its own text."""
    content = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    text, opening, rest_of_seal = content.rpartition(_SEAL_OPENING)
    return opening + rest_of_seal == _seal(text)


def as_text(value: Any) -> str:
    """The value escaped for Markdown: nothing in it can begin HTML, a link, code, a cell or a line."""
    return re.sub(r"[<>&\[\]`*|\\\x00-\x1f]", lambda match: f"&#{ord(match[0])};", str(value))


def _seal(text: str) -> str:
    return f"{_SEAL_OPENING}{files.digest(text)} -->\n"
