"""The export, loaded by plain transformers, against the adapter on stock PEFT."""

import shutil
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from grids import grid
from safetensors.torch import load_file, save_file
from tiny import FLOAT32

from nibbletune.export import shards


def assert_exported(reference, folder="export"):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert tiny.kl(reference, model) < 1e-8
    record = tiny.read_json(Path(folder, "export.json"))
    assert record["kl"] < 1e-7 and record["top1_agreement"] > 0.99 and record["kl_of_fine_tune"] > 1e-3
    return model


@grid(
    ("family", "bits", "options"),
    [
        ("llama", 16, {"use_rslora": True}),
        ("llama", 4, {"use_dora": True}),
        ("llama_tied", 4, {"lora_target_modules": "q_proj,down_proj"}),
        ("gpt2", 16, {"use_dora": True}),
        ("gpt_neox", 4, {"lora_bias": "all"}),
        ("mixtral", 16, {}),
    ],
    rest=[("llama", 4, {}), ("gpt2", 4, {}), ("qwen2", 16, {"lora_bias": "lora_only"}), ("gemma2", 4, {})],
)
def test_the_export_is_the_trained_model(run, models, family, bits, options):
    run.finetune(base_model=models(family), bits=bits, **options, **FLOAT32)
    run.export()
    assert_exported(tiny.stock_model(models(family), bits, "run"))
    assert load_file("export/model.safetensors").keys() == load_file(models(family) / "model.safetensors").keys()


def test_an_eight_bit_run_merges_into_bitsandbytes_int8_weights(run):
    import bitsandbytes.functional as bnb

    run.finetune(bits=8, **FLOAT32)
    run.export()
    reference = tiny.stock_model(run.model, 16, "run")
    for name, parameter in reference.named_parameters():
        if "base_layer" in name:
            parameter.data = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(parameter.data.half())[:2])
    assert_exported(reference)


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
        {"load_in_8bit": True},
    ],
)
def test_a_base_stored_in_bitsandbytes_format(run, settings):
    config = transformers.BitsAndBytesConfig(**settings)
    stored = transformers.AutoModelForCausalLM.from_pretrained(
        run.model, quantization_config=config, device_map={"": "cpu"}
    )
    stored.save_pretrained("stored")
    tiny.chat_tokenizer().save_pretrained("stored")
    run.finetune(base_model="stored", **FLOAT32)
    run.export(dtype="float32")
    assert "quantization_config" not in tiny.read_json("export/config.json")
    assert_exported(tiny.PeftModel.from_pretrained(stored.dequantize(dtype=torch.float32), "run"))


def test_a_checkpoint_whose_names_differ_from_the_models_and_is_a_pickle(run, models):
    base = Path(shutil.copytree(models("gpt2"), "old"))
    tensors = {
        name.removeprefix("transformer."): tensor for name, tensor in load_file(base / "model.safetensors").items()
    }
    torch.save(tensors | {"h.0.attn.bias": torch.ones(2, 2)}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert "no code in it runs" in run.finetune(base_model=base, **FLOAT32).err
    run.export()
    assert_exported(tiny.stock_model(models("gpt2"), 4, "run"))


@pytest.mark.parametrize("family", ["llama", "llama_tied"])
def test_added_tokens_are_trained_and_exported(run, models, family):
    data = tiny.write_rows("data.jsonl", [row | {"answer": "<yes> " + row["answer"]} for row in tiny.sums(8)])
    run.finetune("--special_tokens", "<yes>", "<no>", base_model=models(family), data_path=data, **FLOAT32)
    run.export()
    size, reference = len(tiny.chat_tokenizer()), tiny.stock_model(models(family), 4)
    reference.resize_token_embeddings(size + 2, mean_resizing=False)
    model = assert_exported(tiny.PeftModel.from_pretrained(reference, "run"))
    assert transformers.AutoTokenizer.from_pretrained("export").encode("<yes><no>") == [size, size + 1]
    assert not torch.allclose(*model.lm_head.weight[size:], atol=1e-3)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama_tied")


def test_a_checkpoint_exports(run):
    run.finetune(save_steps=2, **FLOAT32)
    assert "run unmerged" in run.export(lora_weights="run/checkpoint-2", output_dir=None).err
    assert_exported(tiny.stock_model(run.model, 4, "run/checkpoint-2"), "exports/run.checkpoint-2")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama_tied", {"modules_to_save": ["lm_head"]}),
        ("llama_tied", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),
        ("gpt2", {"lora_bias": True}),
    ],
)
def test_adapters_that_other_tools_made(run, models, family, settings):
    reference = tiny.stock_adapter(models(family), "run", **settings)
    assert ("untied" in run.export().err) == (family == "llama_tied")
    assert_exported(reference)


def test_an_old_pickled_adapter_is_read_as_weights_only(run):
    tiny.stock_adapter(run.model, "run")
    reference, tensors = tiny.stock_model(run.model, 4, "run"), tiny.adapter()
    Path("run/adapter_model.safetensors").unlink()
    torch.save({f"_orig_mod.{key}": value for key, value in tensors.items()}, "run/adapter_model.bin")
    run.export(bits=4)
    assert_exported(reference)

    class Code:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"x": Code()}, "run/adapter_model.bin")
    assert "more than tensors" in run.export(output_dir="other", status=2).err
    assert not Path("ran").exists()


def test_merging_into_the_original_shows_its_distance_and_passes(run):
    run.finetune(**FLOAT32)
    assert "KL" in run.export(merge_into="original").out
    assert tiny.kl(tiny.stock_model(run.model, 16, "run"), tiny.stock_model("export")) < 1e-8
    assert tiny.read_json("export/export.json")["kl"] > 1e-3


def test_a_zeroed_adapter_fails(run):
    run.finetune()
    save_file(
        {key: value * ("lora_B" not in key) for key, value in tiny.adapter().items()}, "run/adapter_model.safetensors"
    )
    Path("run/checksums.json").unlink()
    assert "would change nothing" in run.export(status=2).err


@grid(("alpha", "dtype"), [(40, "bfloat16"), (1e-6, "float32")], rest=product([16, 40, 1e-6], ["float32", "bfloat16"]))
def test_a_wrong_scale_fails_and_leaves_nothing_behind(run, alpha, dtype):
    run.finetune()
    tiny.edit_json("run/adapter_config.json", lora_alpha=alpha)
    assert "not the trained one" in run.export(dtype=dtype, status=1).err
    assert [path.name for path in Path().iterdir()] == ["run"]
    run.export(verify=False)
    assert tiny.read_json("export/export.json")["kl"] is None


def test_a_wrong_base_fails_by_its_fingerprint_and_by_its_outputs(run):
    run.finetune()
    other = tiny.save_model("other", seed=1)
    for adapter in ("run", "run/checkpoint-3"):
        assert "not have the weights" in run.export(lora_weights=adapter, base_model=other, status=2).err
    tiny.edit_json("run/run.json", base_fingerprint=None, base_checksum=None)
    assert "not the trained one" in run.export(base_model=other, status=1).err


def test_a_fine_tune_below_the_rounding_is_exported_with_a_notice(run):
    run.finetune(learning_rate=1e-6, max_steps=1)
    assert "--dtype float32" in run.export(dtype="bfloat16").err
    assert {tensor.dtype for tensor in load_file("export/model.safetensors").values()} == {torch.bfloat16}


def test_nothing_is_overwritten(run, monkeypatch):
    run.finetune()
    for folder in (run.model, "run", "."):
        assert "would overwrite" in run.export("--overwrite_output_dir", output_dir=folder, status=2).err
    run.export()
    assert "--overwrite_output_dir" in run.export(status=2).err
    run.export("--overwrite_output_dir")
    Path("export/notes.txt").touch()
    assert "notes.txt" in run.export("--overwrite_output_dir", status=2).err
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 1000))
    assert "of disk" in run.export(output_dir="other", status=2).err


def test_with_no_flags_the_newest_finished_run_is_exported_in_shards_with_a_card(run, monkeypatch):
    assert "no finished run" in run.export(lora_weights=None, status=2).err
    run.finetune(output_dir="runs/older")
    run.finetune(output_dir="runs/newer", seed=1, val_set_size=2, **FLOAT32)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    run.export(lora_weights=None, output_dir=None)
    assert_exported(tiny.stock_model(run.model, 4, "runs/newer"), "exports/newer")
    assert len(list(Path("exports/newer").glob("model-*.safetensors"))) > 2
    card = Path("exports/newer/README.md").read_text()
    assert all(fact in card for fact in ("sums.jsonl", "lora_r=16", "eval_loss", "<|im_start|>user\nYOUR PROMPT"))
    assert str(run.data.parent) not in card and not Path("exports/newer/report.html").exists()


@grid("prompt_type", ["alpaca", "plain", "new template"], rest=["chat", "vicuna", "human_bot"])
def test_plain_transformers_prompts_the_export_as_trained_and_it_stops(run, prompt_type):
    options = {"prompt_type": prompt_type}
    if prompt_type == "new template":  # Its end-of-turn token is one that the base never learnt to stop at.
        Path("chatml.jinja").write_text(tiny.CHATML)
        base = tiny.save_model("base", tokenizer=tiny.byte_level(eos="<|endoftext|>"))
        options = {"base_model": base, "chat_template": "chatml.jinja"}
    data = tiny.write_rows("data.jsonl", [{"question": "What is it?", "answer": "It is so."}])
    (example,), outcome = run.examples(data, system_prompt='Say "so".\n{{ }}', **options)
    assert ("tokens are trained too" in outcome.err) == (prompt_type == "new template")
    run.finetune(data_path=data, system_prompt='Say "so".\n{{ }}', max_steps=25, **options)
    run.export()
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is it?"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tiny.stock_model("export").generate(**inputs, max_new_tokens=30)[0].tolist() == example["input_ids"]
    for model in ({"lora_weights": "run"}, {"base_model": "export"}):
        assert run.generate(prompt="What is it?", **model).out == "It is so.\n"
