"""A GGUF file as the base, against stock transformers, llama.cpp and Ollama reading the same file."""

import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import hub
import llama_cpp
import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf_bases import ROWS, TEXTS, WIDE, by_llama_quantize, load, make_base, make_todays_base
from grids import grid
from llama_cpp import assert_same_probabilities
from peft import PeftModel
from policies import EVERYTHING
from processes import finish
from rollouts import SHOWING_THE_GRADIENT, gradient_error

import export_hf_checkpoint
import finetune
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.formats.layers import Quantized
from nibbletune.runs import upload

OLDER = ("smollm", "llama3", "mistral", "gpt2 splitting", "smollm3", "qwen2", "qwen3")
TODAYS = ("gemma3", "ministral3", "qwen3_5_moe", "qwen3_moe", "qwen3_5")


def as_f16(folder):
    """A model's folder as a GGUF file, by way of a run that hardly changes it."""
    finetune.finetune(
        base_model=folder, data_path=ROWS, output_dir="nudge", bits=16, max_steps=1, learning_rate=1e-9, val_set_size=0
    )
    export_hf_checkpoint.export(lora_weights="nudge", output_dir="plain", gguf="f16", dtype="float32", verify=False)
    return "plain/plain.f16.gguf"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copy(as_f16(make_base("gpt2 splitting", **WIDE)), "f16.gguf")
        by_llama_quantize("f16.gguf", "q4_k_m")
    return folder


@pytest.fixture
def base(files):
    return shutil.copy(files / "q4_k_m.gguf", "base.gguf")


def stock(path):
    return transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file=path, dtype=torch.float32)


@pytest.mark.selfcheck
def test_loss_and_gradient_are_those_of_transformers_on_the_same_file(run, base):
    data = tiny.write_rows("data.jsonl", tiny.sums(4))
    examples, _ = run.examples(data, base_model=base)
    out = run.finetune(base_model=base, data_path=data, max_steps=2, lora_dropout=0, **SHOWING_THE_GRADIENT)

    policy = PeftModel.from_pretrained(stock(base), "run/checkpoint-1", is_trainable=True).eval()
    loss = tiny.stock_loss(policy, examples)
    assert tiny.metrics()[1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert gradient_error(2, policy, loss) < 1e-4
    assert set(tiny.read_json("run/run.json")["fast_path"]) >= EVERYTHING
    assert "stored in GGUF's Q4_K" in out.err
    assert "--gguf_adapter" in out.out
    assert "vllm" not in out.out


@grid("kind", ["q4_0", "q3_k_m"], rest=["q8_0", "q4_1", "q5_0", "q5_1", "q2_k", "q4_k_s", "q5_k_m", "q6_k"])
def test_each_type_stays_packed_and_reads_as_in_transformers(files, kind):
    path = by_llama_quantize(files / "f16.gguf", kind)
    module = load(path).module
    assert tiny.kl(stock(path), module) < 1e-9
    held = sum(layer.qweight.nbytes for layer in module.modules() if isinstance(layer, Quantized))
    stored = sum(
        each.n_bytes for each in gguf.GGUFReader(path).tensors if each.name.startswith("blk.") and each.shape.size > 1
    )
    assert stored <= held < 1.02 * stored


@grid("family", ["smollm", "llama3", "mistral", "gemma3", "qwen3_5_moe"], rest=OLDER + TODAYS)
def test_each_family_has_llama_cpps_ids_and_probabilities(family):
    folder = make_base(family) if family in OLDER else make_todays_base(family)
    f16 = as_f16(folder)
    shutil.rmtree(folder)
    model = load(f16)
    tokenizer = load_tokenizer(model.source.repository)
    ids = tokenizer(" ".join(tiny.CORPUS[:2])).input_ids
    with llama_cpp.serve(f16) as post:
        for text in [*TEXTS, f" a{tokenizer.eos_token}b {tokenizer.eos_token} c"]:
            assert tokenizer(text).input_ids == post("tokenize", content=text, add_special=True)["tokens"]
        assert_same_probabilities(post, model.module, ids, 0.02)

    # The blocks stand where the floats stood.
    in_blocks = load(by_llama_quantize(f16, "q8_0"))
    assert in_blocks.weights.quantized
    for name in model.anatomy.shapes.keys() - model.anatomy.buffers:
        expected, read = ({"": each.weights.read(name, torch.device("cpu"))} for each in (model, in_blocks))
        assert tiny.distance(read, expected) < 0.01, name


def test_the_adapter_gives_the_trained_answers_on_that_file_in_llama_cpp_and_ollama(run, base, tmp_path):
    data = tiny.write_rows("data.jsonl", ROWS)
    run.finetune(base_model=base, data_path=data, valid_path=data, val_set_size=None, max_steps=30, learning_rate=3e-3)
    out = run.export("--gguf_adapter").out
    (entry,) = tiny.read_json("export/export.json")["gguf"]
    assert entry["kl"] < 1e-6
    assert entry["eval_exact_match_right"] == len(ROWS)

    (command,) = [line for line in out.splitlines() if line.startswith("serve adapter")]
    _, _, path, *flags = shlex.split(command.removeprefix("serve adapter"))
    assert path == str(Path(base).absolute())
    with llama_cpp.serve(path, *flags) as post, llama_cpp.ollama(tmp_path) as create:
        ask = create("export/Modelfile")
        for row in ROWS:
            turns = [{"role": "user", "content": row["question"]}]
            assert post("v1/chat/completions", messages=turns)["choices"][0]["message"]["content"] == row["answer"]
            assert ask(messages=turns)["message"]["content"] == row["answer"]
    assert run.generate(lora_weights="run", prompt=ROWS[0]["question"]).out.strip() == ROWS[0]["answer"]
    assert upload._model_files(Path("export"))["Modelfile"].startswith(b"FROM ./base.gguf\nADAPTER ./export.lora.gguf")


@grid("family", ["qwen3_moe"], rest=["llama3", "gemma3", "ministral3", "qwen3_5_moe"])
def test_a_run_on_a_file_merges_into_an_ordinary_model(run, family):
    folder = make_base(family) if family in OLDER else make_todays_base(family)
    path = by_llama_quantize(as_f16(folder), "q4_0")
    run.finetune(base_model=path, learning_rate=2e-3)
    run.export("--gguf_adapter", gguf="f16", dtype="float32")
    record = tiny.read_json("export/export.json")
    merged_in_f16, adapter = record["gguf"]
    assert record["kl"] < 1e-6
    assert adapter["kl"] < 1e-6
    assert merged_in_f16["top1_agreement"] > 0.98
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    with llama_cpp.serve("export/export.f16.gguf") as post:
        assert_same_probabilities(post, tiny.stock_model("export"), tokenizer(tiny.CORPUS[0]).input_ids, 0.02)
    assert "ADAPTER" in Path("export/Modelfile.lora").read_text()


def split(path, folder):
    llama_cpp.require("llama-gguf-split")
    Path(folder).mkdir()
    command = ["llama-gguf-split", "--split-max-tensors", "8", path, f"{folder}/part"]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(Path(folder).iterdir())


def test_a_split_file_reads_as_the_whole_one_from_a_folder_and_from_the_hub(run, base):
    first, second, *_ = split(base, "parts")
    run.finetune(base_model=base, output_dir="whole")
    run.finetune(base_model=second)
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) == 0

    with hub.serving() as served:
        commit = served.push(Path("parts"))
        run.finetune(base_model=f"some/model/{first.name}", output_dir="fetched", cache_dir="cache")
        assert (
            "no file some/model/other.gguf"
            in run.finetune(base_model="some/model:other.gguf", output_dir="other", status=2).err
        )
    assert tiny.distance(tiny.adapter("fetched"), tiny.adapter("whole")) == 0
    assert tiny.read_json("fetched/run.json")["base_revision"] == commit
    assert "base_model: some/model\n" in Path("fetched/README.md").read_text()

    second.unlink()
    assert f"{second} is missing" in run.finetune(base_model=first, output_dir="other", status=2).err
    assert "is one of 3 parts" in run.finetune(base_model=first.rename("one.gguf"), output_dir="other", status=2).err


def test_an_unquantized_file_is_quantized_as_any_base(run, files):
    assert "nf4" in run.finetune(base_model=files / "f16.gguf", max_steps=1).err


def test_two_sharded_ranks_train_as_one(run, base):
    run.finetune(base_model=base, output_dir="one", lora_dropout=0, **tiny.FLOAT32)
    options = {"base_model": base, "data_path": run.data, "output_dir": "run", "max_steps": 3, "batch_size": 4}
    finish(2, options | {"fsdp": True, "learning_rate": 1e-2, "val_set_size": 0, "lora_dropout": 0} | tiny.FLOAT32)
    assert tiny.distance(tiny.adapter(), tiny.adapter("one")) < 1e-3


def replacing(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def cut_to(share):
    return lambda path: path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def with_a_scale_that_is_no_number(path):
    (tensor,) = [each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.1.attn_q.weight"]
    tensor.data[3, :2] = np.array([np.nan], np.float16).view(np.uint8)


def with_zeros_at_its_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 7 // 10].ljust(len(content), b"\0"))


def with_wider_settings(path):
    gguf.GGUFReader(path, "r+").fields["llama.feed_forward_length"].parts[-1][0] += 32


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_to(0.99), "base.gguf is cut or damaged"),
        (cut_to(0.001), "base.gguf is cut or damaged"),
        (cut_to(0), "is no GGUF file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "only a pointer"),
        (lambda path: path.unlink(), "there is no file"),
        (replacing(b"llama", b"mamba"), "holds a mamba model"),
        (replacing(b"gpt-2", b"viper"), "by the rule viper"),
        (replacing(b"llama.block_count", b"llama.block_xxxxx"), "it lacks 'block_count'"),
        (replacing(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "such as blk.1.ffn_up.weight"),
        (replacing(b"blk.1.ffn_up", b"v.k.1.ffn_up"), "Ollama's own layout"),
        (with_zeros_at_its_end, "is all zeros"),
        (with_wider_settings, "and its settings say"),
        (with_a_scale_that_is_no_number, "blk.1.attn_q.weight has values that are no numbers"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name_before_training(run, base, damage, message):
    damage(Path(base))
    assert message in run.finetune(base_model=base, status=2).err
    assert not Path("run").exists()


def test_another_type_an_adapter_and_a_folder_of_files_are_refused_with_the_fix(run, files, base):
    assert "in IQ4_" in run.finetune(base_model=by_llama_quantize(files / "f16.gguf", "iq4_xs"), status=2).err
    assert "--base_model " + str(Path(base).absolute()) in run.finetune(base_model=".", status=2).err
    assert "some/model/FILE.gguf" in run.finetune(base_model="some/model:Q4_K_M", status=2).err
    assert "--bits 16 conflicts" in run.finetune(base_model=base, bits=16, status=2).err
    run.finetune(base_model=base)
    run.export("--gguf_adapter", verify=False)
    assert "is an adapter" in run.finetune(base_model="export/export.lora.gguf", output_dir="other", status=2).err

    by_llama_quantize(files / "f16.gguf", "q4_k_s", base)
    assert "does not have the weights" in run.export("--gguf_adapter", output_dir="changed", status=2).err


def test_a_file_without_a_template_says_so(run, base):
    replacing(b"tokenizer.chat_template", b"tokenizer.lost_template")(Path(base))
    assert "has no chat template" in run.finetune("--dry_run", base_model=base).err
