"""GGUF files in real llama.cpp: its token ids, its probabilities and its greedy answers against ours."""

from pathlib import Path

import llama_cpp
import pytest
import tiny
import transformers
from llama_cpp import assert_same_probabilities
from tiny import tool_row
from tokenizers import Tokenizer, pre_tokenizers

from nibbletune.export import shards

TEXTS = [
    "It's  12345",
    "What is the sum of these numbers?\n\n  WE'LL see: naïve café 日本語 🙂",
    "a\tb  c...",
    "the end",
]
ROWS = [
    {"question": "What is it?", "answer": "It is the quick fox."},
    {"question": "And so?", "answer": "12 lazy dogs"},
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


def make_base(kind):
    if kind == "mistral":
        return tiny.save_model("base", "mistral", tiny.sentencepiece(Path("pieces")), sliding_window=None)
    if kind == "llama3":
        splitter = tiny.split_by(tiny.QWEN_SPLITTING.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
        tokenizer = tiny.byte_level(("<|begin_of_text|>", "<|eot_id|>"), splitter, bos="<|begin_of_text|>")
        return tiny.save_model(
            "base", "llama", tokenizer, rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 32}
        )
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
    family, splitter = {"gpt2 splitting": ("llama", None), "smollm": ("llama_tied", digits)}.get(kind) or (
        kind,
        tiny.split_by(tiny.QWEN_SPLITTING),
    )
    tokenizer = tiny.byte_level(splitter=splitter)
    tokenizer.chat_template = tiny.CHATML
    base = tiny.save_model("base", family, tokenizer, vocab_size=384)
    if kind == "smollm":  # As in the real model, a class that drops the digit rule when it loads.
        settings = tiny.read_json("base/tokenizer_config.json") | {"tokenizer_class": "GPT2Tokenizer"}
        tiny.write_rows("base/tokenizer_config.json", [settings])
    return base


@pytest.mark.parametrize(
    ("kind", "gguf"),
    [
        ("gpt2 splitting", "f16"),
        ("smollm", "q8_0"),
        ("llama3", "f16"),
        ("mistral", "f16"),
        ("qwen2", "f16"),
        ("qwen3", "f16"),
    ],
)
def test_llama_cpp_agrees(run, kind, gguf):
    data = tiny.write_rows("data.jsonl", ROWS)
    run.finetune(
        base_model=make_base(kind), data_path=data, max_steps=50, learning_rate=5e-3, system_prompt="Be brief."
    )
    run.export(gguf=gguf)
    model, tokenizer = tiny.stock_model("export"), transformers.AutoTokenizer.from_pretrained("export")
    with llama_cpp.serve(f"export/export.{gguf}.gguf") as post:
        for text in TEXTS:
            assert (
                post("tokenize", content=text, add_special=True)["tokens"]
                == Tokenizer.from_file("base/tokenizer.json").encode(text).ids
            )
        assert_same_probabilities(
            post, model, tokenizer(" ".join(tiny.CORPUS[:1] * 2) + " the").input_ids, 0.02 if gguf == "f16" else 0.3
        )
        for row in ROWS:
            turns = [{"role": "user", "content": row["question"]}]
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            expected = model.generate(**inputs, max_new_tokens=30)[0, len(prompt) :].tolist()
            assert (
                post("completion", prompt=prompt, n_predict=30, temperature=0, return_tokens=True)["tokens"] == expected
            )
            choice = post("v1/chat/completions", messages=turns, temperature=0, max_tokens=30)["choices"][0]
            assert (choice["message"]["content"], choice["finish_reason"]) == (row["answer"], "stop")
    modelfile = Path("export/Modelfile").read_text()
    assert (
        f"FROM ./export.{gguf}.gguf" in modelfile
        and "Be brief." in modelfile
        and f'stop "{tokenizer.eos_token}"' in modelfile
    )


def test_llama_cpp_renders_our_layout_for_tools(run):
    row = tool_row(as_string=True)
    (example,), _ = run.examples(tiny.write_rows("data.jsonl", [row]))
    run.finetune(data_path="data.jsonl")
    run.export(gguf="f16")
    with llama_cpp.serve("export/export.f16.gguf") as post:
        prompt = post("apply-template", messages=row["messages"][:-1], tools=row["tools"])["prompt"]
    assert prompt + "Take a coat.<|im_end|>" == tiny.chat_tokenizer().decode(example["input_ids"])


def test_what_is_not_covered_is_refused_before_the_merge(run, models, monkeypatch):
    monkeypatch.setattr(shards, "write", None)
    odd = tiny.save_model("odd", tokenizer=tiny.byte_level(splitter=tiny.split_by(r"\w+")))
    for base in (models("gpt2"), odd):
        run.finetune("--overwrite_output_dir", base_model=base)
        assert "convert_hf_to_gguf.py" in run.export(gguf="f16", status=2).err
    assert not Path("export").exists()
