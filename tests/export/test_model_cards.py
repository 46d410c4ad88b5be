"""The code in the cards of a run and of its export, run as it stands."""

import re
import warnings
from pathlib import Path

import tiny
import zoo
from grids import grid


def printed_by(card, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", Path(card).read_text(), re.DOTALL)
    capsys.readouterr()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected|did not match)")
        exec(code, {})
    return capsys.readouterr().out.removesuffix("\n")


@grid(
    ("family", "options"),
    [("mistral3", {"special_tokens": "<|yes|>"}), ("llama", {"prompt_type": "raw"})],
    rest=[
        ("llama", {"special_tokens": "<|yes|>"}),
        ("llama_tied", {"special_tokens": "<|yes|>", "prompt_type": "alpaca"}),
        ("qwen3_5", {}),
        ("gemma3", {"special_tokens": "<|yes|>"}),
        ("qwen3_moe", {}),
    ],
)
def test_each_card_prints_the_trained_answer(run, capsys, family, options):
    if family in zoo.FAMILIES:
        zoo.save(family, Path("models/base"), tiny.chat_tokenizer())
    else:
        tiny.save_model("models/base", family)
    data = tiny.write_rows("data.jsonl", [{"prompt": "YOUR PROMPT", "completion": "It is <|yes|>."}])
    run.finetune(base_model="models/base", data_path=data, bits=16, max_steps=40, learning_rate=1e-2, **options)
    run.export()
    assert printed_by("run/README.md", capsys) == printed_by("export/README.md", capsys) == "It is <|yes|>."
