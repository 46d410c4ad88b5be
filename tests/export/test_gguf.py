"""GGUF files in real llama.cpp: its token ids, its probabilities and its greedy answers against ours."""

import re
import shutil
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tiny
import transformers
import zoo
from gguf_bases import ROWS, TEXTS, make_base, make_todays_base
from grids import grid
from llama_cpp import assert_same_probabilities
from peft import PeftModel
from safetensors.torch import save_file
from tiny import tool_row
from tokenizers import Tokenizer

from nibbletune.export import shards
from nibbletune.export.llama_cpp import programs


@grid(
    ("kind", "file_type"),
    [("smollm", "q8_0"), ("llama3", "f16"), ("mistral", "f16")],
    rest=[("gpt2 splitting", "f16"), ("smollm3", "f16"), ("qwen2", "f16"), ("qwen3", "f16")],
)
def test_llama_cpp_agrees(run, kind, file_type):
    data = tiny.write_rows("data.jsonl", ROWS)
    run.finetune(
        base_model=make_base(kind), data_path=data, max_steps=50, learning_rate=5e-3, system_prompt="Be brief."
    )
    run.export(gguf=file_type)
    model, tokenizer = tiny.stock_model("export"), transformers.AutoTokenizer.from_pretrained("export")
    with llama_cpp.serve(f"export/export.{file_type}.gguf") as post:
        for text in TEXTS:
            written = (tokenizer.bos_token or "") + text  # As a template writes it.
            expected = Tokenizer.from_file("base/tokenizer.json").encode(written, add_special_tokens=False).ids
            assert post("tokenize", content=text, add_special=True)["tokens"] == expected
        assert_same_probabilities(
            post,
            model,
            tokenizer(" ".join(tiny.CORPUS[:1] * 2) + " the").input_ids,
            0.02 if file_type == "f16" else 0.3,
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
        f"FROM ./export.{file_type}.gguf" in modelfile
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


def base_gguf(run):
    """Through an adapter that changes nothing."""
    our_records = shutil.ignore_patterns("run.json", "probe.*", "checksums.json", "checkpoint-*")
    shutil.copytree("run", "nothing", ignore=our_records)
    save_file({key: 1e-20 * value for key, value in tiny.adapter().items()}, "nothing/adapter_model.safetensors")
    run.export(lora_weights="nothing", output_dir="plain", gguf="f16", dtype="float32", verify=False)
    return "plain/plain.f16.gguf"


@grid("family", ["gemma3", "ministral3", "qwen3_5_moe"], rest=["qwen3_moe", "mistral3", "qwen3_5"])
def test_todays_families_agree_with_llama_cpp_merged_and_as_an_adapter(run, family):
    run.finetune(base_model=make_todays_base(family), bits=16, max_steps=2, learning_rate=2e-3)
    run.export("--gguf_adapter", gguf="f16", dtype="float32")
    assert all(entry["kl"] < 1e-4 for entry in tiny.read_json("export/export.json")["gguf"])
    trained, raw = PeftModel.from_pretrained(zoo.stock("base"), "run"), Tokenizer.from_file("base/tokenizer.json")
    ids = raw.encode(" ".join(tiny.CORPUS[:2])).ids
    with llama_cpp.serve("export/export.f16.gguf") as post:
        for text in TEXTS:
            assert (tokens := post("tokenize", content=text)["tokens"]) == raw.encode(
                text, add_special_tokens=False
            ).ids
            assert post("detokenize", tokens=tokens)["content"] == text
        assert_same_probabilities(post, trained, ids, 0.02)
    with llama_cpp.serve(base_gguf(run), "--lora", "export/export.lora.gguf") as post:
        assert_same_probabilities(post, trained, ids, 0.02)
        with trained.disable_adapter(), pytest.raises(AssertionError):
            assert_same_probabilities(post, trained, ids, 0.02)


@pytest.mark.parametrize("flag", ["--use_rslora", "--qalora"])
def test_an_adapter_alone_is_written_without_a_merge_and_measured_on_the_original_weights(run, flag):
    run.finetune(flag, system_prompt="Be brief.")
    out = run.export("--gguf_adapter").out
    run.export(output_dir="original", merge_into="original")
    assert (
        not list(Path("export").glob("*.safetensors")) and "Be brief." in Path("export/chat_template.jinja").read_text()
    )
    assert "--lora export/export.lora.gguf" in out
    alone, merged = (tiny.read_json(f"{folder}/export.json") for folder in ("export", "original"))
    assert alone["gguf_kl"] == pytest.approx(merged["kl"], rel=1e-3) and merged["kl"] > 1e-3
    tiny.edit_json("run/adapter_config.json", lora_alpha=1)
    assert "not the trained" in run.export("--gguf_adapter", output_dir="edited", status=1).err


@pytest.mark.parametrize("flag", ["--use_dora", "--special_tokens=<new>", "--lora_bias=all"])
def test_an_adapter_that_is_more_than_two_matrices_is_refused(run, models, flag):
    run.finetune(flag, base_model=models("qwen2"), max_steps=1)
    assert "Export the merged model" in run.export("--gguf_adapter", status=2).err


@pytest.fixture
def wide_run(run):
    """k-quants have blocks of 256."""
    llama_cpp.require("llama-quantize")
    base = tiny.save_model("base", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    data = tiny.write_rows("data.jsonl", ROWS)
    run.finetune(base_model=base, data_path=data, max_steps=20, learning_rate=3e-3)


def test_several_types_are_quantized_measured_and_served(run, wide_run):
    out = run.export("--gguf", "Q4_K_M", "q2_k", "q8_0", "bf16").out
    record = tiny.read_json("export/export.json")
    q4, q2, q8, bf16 = entries = record["gguf"]
    assert sorted(path.name for path in Path("export").glob("*.gguf")) == sorted(entry["file"] for entry in entries)
    assert q2["bytes"] < q4["bytes"] < q8["bytes"] and q2["kl"] > q4["kl"] == record["gguf_kl"] > q8["kl"] > bf16["kl"]
    assert re.search(rf"export.q2_k.gguf .* {q2['kept']:.0%}", out) and "q4_k_m" in Path("export/Modelfile").read_text()
    assert gguf.GGMLQuantizationType.Q4_K in {
        each.tensor_type for each in gguf.GGUFReader(f"export/{q4['file']}").tensors
    }
    with llama_cpp.serve(f"export/{q4['file']}") as post:
        turns = [{"role": "user", "content": ROWS[0]["question"]}]
        choice = post("v1/chat/completions", messages=turns, temperature=0)["choices"][0]
        assert choice["message"]["content"] == ROWS[0]["answer"]

    assert "needs 1,536 tokens" in run.export(output_dir="guided", gguf="q2_k", imatrix="data.jsonl", status=2).err
    run.export(output_dir="guided", gguf="q2_k", imatrix=Path(run.data).absolute())
    guided = Path("guided/guided.q2_k.gguf").read_bytes()
    assert b"quantize.imatrix" in guided and str(Path.cwd().parent).encode() not in guided
    assert not list(Path("guided").glob("imatrix*"))


def test_a_broken_file_and_a_failing_quantizer_export_nothing(run, wide_run, monkeypatch):
    quantize = programs.quantize

    def scrambling(source, target, *rest):
        quantize(source, target, *rest)
        for tensor in gguf.GGUFReader(target, "r+").tensors:
            tensor.data[:] = tensor.data[::-1].copy()

    monkeypatch.setattr(programs, "quantize", scrambling)
    assert "export.q3_k_m.gguf is not the trained model" in run.export(gguf="q3_k_m", status=1).err
    monkeypatch.setattr(programs, "quantize", lambda source, *rest: quantize(source.with_name("README"), *rest))
    assert "llama-quantize ended with status 1" in run.export(gguf="q3_k_m", status=1).err
    assert not Path("export").exists()


def test_what_is_not_covered_is_refused_before_the_merge(run, models, monkeypatch):
    monkeypatch.setattr(shards, "write", None)
    odd = tiny.save_model("odd", tokenizer=tiny.byte_level(splitter=tiny.split_by(r"\w+")))
    all_rotating = tiny.save_model("rotating", "smollm3", no_rope_layers=[1] * 4)
    for base in (models("gpt2"), models("gemma3"), odd, all_rotating):  # That Gemma's layers alternate.
        run.finetune("--overwrite_output_dir", base_model=base, max_steps=1)
        error = run.export("--gguf_adapter", gguf="q8_0", status=2).err
        assert "python convert_hf_to_gguf.py export --outtype f16 --outfile export.f16.gguf\n" in error
        assert (
            "llama-quantize export.f16.gguf export.q8_0.gguf q8_0" in error and "convert_lora_to_gguf.py run" in error
        )
    monkeypatch.setenv("PATH", "")
    assert "conda install -c conda-forge llama.cpp" in run.export(gguf="q3_k_m", status=2).err
    assert not Path("export").exists()
