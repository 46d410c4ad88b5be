"""finetune.py in one process."""

import math
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from grids import grid
from safetensors.torch import save_file

from nibbletune.base.tensor_files import TensorFile
from nibbletune.engine.optimizer import Optimizer
from nibbletune.engine.policy import Policy


@pytest.mark.selfcheck
@grid(
    ("bits", "dtype", "checkpointing"),
    [(4, "bfloat16", False), (8, "float16", True), (16, "float32", True)],
    rest=product([4, 8, 16], ["float32", "bfloat16", "float16"], [False, True]),
)
def test_every_precision_trains_on_the_fast_path(run, bits, dtype, checkpointing):
    types = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    outcome = run.finetune(bits=bits, gradient_checkpointing=checkpointing, val_set_size=2, max_steps=4, **types)
    record = tiny.read_json("run/run.json")
    assert record["results"]["eval_loss"] < record["results"]["eval_loss_before"] - 0.5
    assert (record["compute_dtype"], record["plan"]["checkpointed_layers"]) == (dtype, 2 * checkpointing)
    assert "runs without" not in outcome.err
    assert {tensor.dtype for tensor in tiny.adapter().values()} == {torch.float32}
    assert ("very slow" in outcome.err) == (dtype != "float32" and not torch.cuda.is_available())


@pytest.mark.parametrize(
    "options", [{"lora_bias": "all"}, {"use_dora": True}, {"fast": False}, {"special_tokens": "<x>"}]
)
def test_variants_train_in_half_precision(run, models, options):
    run.finetune(base_model=models("gpt_neox"), bf16=True, lora_dropout=0.1, max_steps=4, **options)
    assert tiny.metrics()[-1]["loss"] < tiny.metrics()[0]["loss"] - 0.3


def test_several_steps_follow_a_stock_loop(run):
    tiny.stock_adapter(run.model, "start")
    options = {"lora_weights": "start", "max_train_samples": 6, "bf16": False, "fp16": False}
    examples, _ = run.examples(run.data, **options)
    run.finetune(
        batch_size=6, max_steps=4, warmup_steps=0, weight_decay=0.1, max_grad_norm=0.5, learning_rate=1e-3, **options
    )

    model = tiny.stock_model(run.model, 4, "start")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-3, weight_decay=0.1)
    schedule = transformers.get_scheduler("cosine", optimizer, 0, 4)
    for line in tiny.metrics():
        (loss := tiny.stock_loss(model, examples)).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        expected = loss.item(), norm.item(), schedule.get_last_lr()[0]
        assert (line["loss"], line["grad_norm"], line["learning_rate"]) == pytest.approx(expected, rel=1e-4)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained("stock")
    assert tiny.distance(tiny.adapter(), tiny.adapter("stock")) < 1e-4


@pytest.mark.parametrize(
    "schedule", ["cosine", "linear", "constant", "polynomial", "inverse_sqrt", "cosine_with_restarts"]
)
def test_even_one_step_learns(run, schedule):
    outcome = run.finetune(max_steps=1, warmup_steps=100, lr_scheduler_type=schedule)
    assert tiny.metrics()[0]["learning_rate"] == pytest.approx(1e-2)
    assert "--warmup_steps" in outcome.err


def test_a_finished_run_follows_the_contract(run):
    outcome = run.finetune(
        "--use_auth_token",
        "hf_secret",
        output_dir=None,
        run_id=7,
        max_steps=4,
        val_set_size=5,
        eval_steps=2,
        logging_steps=2,
    )
    folder = Path("runs/llama.sums.7")
    record = tiny.read_json(folder / "run.json")
    assert (record["format_version"], record["options"]["lora_r"], record["results"]["steps"]) == (2, 16, 4)
    assert record["results"]["tokens_per_second"] > 0 and record["results"]["peak_memory_bytes"] > 0
    assert record["versions"]["torch"] == torch.__version__ and record["data_fingerprint"]
    assert [line["step"] for line in tiny.metrics(folder)] == [2, 4]
    assert [line["step"] for line in tiny.metrics(folder, "eval_loss")] == [0, 2, 4]
    assert f"--lora_weights {folder}" in outcome.out and "step 4/4" in outcome.err
    written = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in written} == {".json", ".jsonl", ".safetensors", ".jinja", ".html", ".md"}
    assert "hf_secret" not in outcome.out + outcome.err
    assert not [path for path in written if b"hf_secret" in path.read_bytes()]
    assert [path.name for path in written if b"the sum of" in path.read_bytes()] == ["report.html"]


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "llama_tied"])
def test_stock_peft_gives_the_held_out_loss_that_we_report(run, models, family):
    held_out = tiny.write_rows("held.jsonl", tiny.sums(50)[40:])
    run.finetune(base_model=models(family), valid_path=held_out, val_set_size=None, bf16=False, fp16=False)
    examples, results = run.examples(held_out)[0], tiny.read_json("run/run.json")["results"]
    for adapter, key in ((None, "eval_loss_before"), ("run", "eval_loss"), ("run/checkpoint-3", "eval_loss")):
        expected = tiny.stock_loss(tiny.stock_model(models(family), 4, adapter), examples).item()
        assert results[key] == pytest.approx(expected, rel=1e-4)


def test_epochs_may_be_fractional_and_the_held_out_split_never_eats_the_data(run):
    outcome = run.finetune(max_steps=None, num_epochs=0.5, val_set_size=1000)
    assert "20 to train on" in outcome.err and "would leave too few" in outcome.err
    assert len(tiny.metrics()) == 3


def test_lora_weights_carries_on_from_a_run(run):
    run.finetune(prompt_type="vicuna", bits=8, lora_r=4, batch_size=40, max_steps=6)
    run.finetune(base_model=None, lora_weights="run", output_dir="more", batch_size=40, max_steps=1)
    options = tiny.read_json("more/run.json")["options"]
    assert (options["prompt_type"], options["bits"], options["lora_r"]) == ("vicuna", 8, 4)
    assert tiny.metrics("more")[0]["loss"] < tiny.metrics()[-1]["loss"]
    assert "--lora_r conflicts" in run.finetune(lora_weights="run", output_dir="x", lora_r=8, status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {}, "empty adapter"),
        (lambda tensors: dict(list(tensors.items())[1:]), "lacks 1 tensors"),
        (lambda tensors: tensors | {"base_model.model.x.lora_A.weight": torch.ones(2)}, "has no place for"),
        (lambda tensors: {key: value * math.nan for key, value in tensors.items()}, "NaN"),
    ],
)
def test_a_broken_adapter_is_an_error_in_every_script(run, change, message):
    tiny.stock_adapter(run.model, "start")
    save_file(change(tiny.adapter("start")), "start/adapter_model.safetensors")
    assert message in run.finetune(lora_weights="start", status=2).err
    assert message in run.export(lora_weights="start", status=2).err
    assert message in run.generate(lora_weights="start", prompt="x", status=2).err


def poison(monkeypatch, calls):
    """Make the loss of these training passes NaN."""
    backward, count = Optimizer.backward, iter(range(1, 100))
    monkeypatch.setattr(
        Optimizer, "backward", lambda self, loss: backward(self, loss * (math.nan if next(count) in calls else 1))
    )


@pytest.mark.report
def test_a_step_that_is_not_finite_is_skipped_and_named(run, monkeypatch):
    poison(monkeypatch, {2})
    assert "step 2 is skipped" in run.finetune().err
    assert [line["loss"] is None for line in tiny.metrics()] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in tiny.adapter().values())


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(run, monkeypatch):
    poison(monkeypatch, range(3, 100))
    assert "diverged" in run.finetune(max_steps=9, save_steps=1, save_total_limit=1, status=1).err
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]
    assert not Path("run/adapter_model.safetensors").exists()


def test_an_fp16_overflow_repeats_the_step_at_a_lower_scale(run, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda device, init_scale, enabled: scaler(device, 2.0**24, enabled=enabled)
    )
    assert "skipped" not in run.finetune(fp16=True, max_steps=1).err
    assert tiny.read_json("run/checkpoint-1/state.json")["scaler"]["scale"] < 2**24


def test_a_gradient_that_misses_the_adapter_stops_the_run_at_step_one(run, monkeypatch):
    logprobs = Policy.logprobs

    def constant(self, batch):
        true = logprobs(self, batch)
        return true._replace(values=0 * true.values)

    monkeypatch.setattr(Policy, "logprobs", constant)
    assert "no gradient reaches" in run.finetune(fast=False, status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_path": "missing.jsonl"}, "no data file at missing.jsonl"),
        ({"base_model": "./missing"}, "no model folder"),
        ({"base_model": "nobody/nothing", "local_files_only": True}, "neither a folder nor a model"),
        ({"lora_target_modules": "q_proj,query"}, "query matches no linear layer"),
        ({"lerning_rate": 1}, "Did you mean --learning_rate"),
        ({"batch_size": 0}, "--batch_size must be at least 1"),
        ({"learning_rate": "nan"}, "takes a number"),
        ({"bits": 3}, "Choose from 4, 8, 16"),
        ({"bf16": True, "fp16": True}, "conflict"),
        ({"cutoff_len": 5}, "Raise --cutoff_len"),
        ({"system_prompt": "@missing.txt"}, "missing.txt"),
        ({"lora_weights": "missing"}, "no adapter at missing"),
        ({"max_memory": "100MiB"}, "What would help"),
        ({"early_stopping_patience": 1}, "needs held-out data"),
        ({"do_mmlu_eval": True, "mmlu_dataset": "missing.jsonl"}, "MMLU cannot be had"),
        ({"resume_from_checkpoint": "missing"}, "no whole checkpoint"),
    ],
)
def test_bad_input_gets_one_message_before_any_weight_is_read(run, monkeypatch, options, message):
    monkeypatch.setattr(TensorFile, "__init__", None)
    outcome = run.finetune(status=2, **options)
    assert message in outcome.err and outcome.err.count("error:") == 1
    assert not Path("run").exists()


def test_a_dry_run_needs_no_weights_and_creates_no_run(run):
    (tiny.save_model("bare") / "model.safetensors").unlink()
    outcome = run.finetune("--dry_run", base_model="bare")
    assert "3 steps of 4" in outcome.out and "activations" in outcome.out and "[[It is " in outcome.out
    assert not Path("run").exists()
    assert "has no model.safetensors" in run.finetune(base_model="bare", status=2).err


def test_a_run_is_never_overwritten_unasked_and_overwriting_spares_other_files(run):
    run.finetune(save_steps=1)
    Path("run/notes.txt").write_text("mine")
    first = tiny.adapter()
    assert "--overwrite_output_dir" in run.finetune(status=2).err
    run.finetune("--overwrite_output_dir", data_path="missing.json", status=2)
    assert tiny.distance(tiny.adapter(), first) == 0
    run.finetune("--overwrite_output_dir", max_steps=1)
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert Path("run/notes.txt").read_text() == "mine"
    assert "no run of ours" in run.finetune("--overwrite_output_dir", output_dir=run.model, status=2).err
