"""Tiles, and what waits in host memory: each gives the gradient of none, within the memory that was planned."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pretend_cuda
import processes
import pytest
import tiny
import torch
import transformers
import zoo
from grids import grid
from policies import first_gradient
from tiny import FLOAT32

from nibbletune.devices import allocator
from nibbletune.devices.copies import Copier
from nibbletune.engine import sampler_check
from nibbletune.engine.engine import Engine
from nibbletune.evaluate.evaluator import Evaluator
from nibbletune.kernels import loss, tiles
from nibbletune.memory import estimate
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.sampling import padded
from nibbletune.sampling.requests import PROMPT_TOKENS_AT_ONCE

EVERY_SAVING = {"checkpointed_layers": 4, "host_embedding": True, "host_inputs": True, "host_layers": 3}


def force(patch, **savings):
    """A plan with these savings, and tiles that a tiny model's micro-batch has several of."""

    def plans(self):
        embedding = savings.get("host_embedding", False) and self.model.can_offload_embedding
        return [replace(MemoryPlan(4096), **savings | {"host_embedding": embedding})]

    patch.setattr(Planner, "_plans", plans)
    for kind in tiles.TILE_TOKENS:
        patch.setitem(tiles.TILE_TOKENS, kind, 64)


def fast_path(folder="run"):
    return set(tiny.read_json(f"{folder}/run.json")["fast_path"])


@pytest.mark.selfcheck
@pytest.mark.report
@grid(
    ("family", "options", "savings"),
    [("llama", {"special_tokens": "<new>"}, {"host_embedding": True}), ("gpt2", {"bits": 8}, EVERY_SAVING)],
    rest=[
        ("llama", {}, {"checkpointed_layers": 4}),
        ("llama", {"lora_target_modules": "up_proj"}, {"checkpointed_layers": 3, "host_inputs": True}),
        ("llama", {"bits": 16, "use_dora": True}, {"host_layers": 4}),
        ("llama", {"fast": False}, EVERY_SAVING),
        ("gemma4", {"bits": 16}, EVERY_SAVING),
        ("gpt_oss", {}, EVERY_SAVING),
        ("qwen3_5_moe", {"bits": 16}, EVERY_SAVING),
    ],
)
def test_an_offload_level_changes_neither_the_gradient_nor_an_evaluation(run, monkeypatch, family, options, savings):
    if family in zoo.FAMILIES:
        base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    else:
        base = tiny.save_model("base", family, num_hidden_layers=4)
    data = tiny.write_rows("data.jsonl", [row | {"answer": "."} for row in tiny.sums(7)])
    options = FLOAT32 | {"base_model": base, "data_path": data, "batch_size": 6, "val_set_size": 1} | options
    run.finetune(output_dir="start", max_steps=1, **options | {"val_set_size": 0, "fast": False})
    options |= {"lora_weights": "start", "max_steps": 1, "lora_target_modules": None}
    run.finetune(**options)
    gradient, scores, samples = first_gradient(), tiny.metrics(key="eval_loss"), report_samples()
    force(monkeypatch, **savings)
    tiled, tiled_in_training = tiles.tiled, set()

    def noting(work, *arguments):
        tiled_in_training.add(work.module.training)
        return tiled(work, *arguments)

    monkeypatch.setattr(tiles, "tiled", noting)
    with pretend_cuda.unless_real():
        assert "runs without" not in run.finetune(overwrite_output_dir=True, **options).err
    assert tiny.distance(first_gradient(), gradient) < 1e-4 and report_samples() == samples
    assert tiny.metrics(key="eval_loss")[0] == pytest.approx(scores[0], rel=1e-4)
    if options.get("fast", True):
        assert (True in tiled_in_training) == ("checkpointed_layers" in savings)
        assert ("overlapped copies" in fast_path()) == bool(savings.keys() & {"host_inputs", "host_layers"})
    run.export()


def report_samples():
    return re.findall(r"<td><pre>(.*?)</pre>", Path("run/report.html").read_text(), re.DOTALL)


def test_a_tile_draws_the_same_dropout_again():
    layer, x = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 8)), torch.randn(1, 30, 8)
    gradients = []
    for forward in (
        lambda: tiles.tiled(tiles.TokenWise(layer, layer, torch.float32, torch.enable_grad), x, 3),
        lambda: torch.cat([layer(tile) for tile in x.split(10, 1)], 1),
    ):
        torch.manual_seed(0)
        layer.zero_grad()
        forward().square().sum().backward()
        gradients.append(layer[1].weight.grad)
    torch.testing.assert_close(*gradients)


def test_a_run_with_every_offload_level_resumes_exactly_and_on_a_cpu(run, monkeypatch):
    options = FLOAT32 | {"base_model": tiny.save_model("base", num_hidden_layers=4), "save_steps": 2}
    options |= {"data_path": tiny.write_rows("pairs.jsonl", tiny.pairs(12)), "objective": "dpo"}
    resumed = options | {"resume_from_checkpoint": "run/checkpoint-2"}
    with pretend_cuda.unless_real(), monkeypatch.context() as patch:
        force(patch, **EVERY_SAVING)
        run.finetune(**options)
        patch.setattr(Planner, "choose", lambda self, saved: saved)  # As on a card that still needs them.
        assert "the weights of 3 layers" in run.finetune(output_dir="resumed", **resumed).err
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter()) <= 1e-4 * torch.cuda.is_available()
    processes.finish(
        1, resumed | {"output_dir": "cpu", "max_steps": 3, "batch_size": 4, "learning_rate": 1e-2, "val_set_size": 0}
    )
    assert "host memory" not in Path("rank0.log").read_text()
    assert tiny.distance(tiny.adapter("cpu"), tiny.adapter()) < 1e-2


def force_every_offload_level(rank):
    force(pytest.MonkeyPatch(), **EVERY_SAVING)


@pytest.mark.selfcheck
def test_every_offload_level_under_fsdp(run):
    options = FLOAT32 | {"base_model": tiny.save_model("base", num_hidden_layers=4), "data_path": run.data}
    options |= {"batch_size": 9, "max_steps": 3, "learning_rate": 1e-3, "val_set_size": 2}
    run.finetune(**options)
    output = processes.finish(2, options | {"fsdp": True, "output_dir": "sharded"}, force_every_offload_level)
    assert "recomputed in tiles; in host memory: the embedding, the recomputed layers' inputs, the weights" in output
    assert tiny.distance(tiny.adapter("sharded"), tiny.adapter()) < 1e-4


@pytest.mark.selfcheck
@grid("savings", [{"checkpointed_layers": 2, "host_inputs": True}], rest=[{"host_layers": 4}])
def test_a_copy_that_races_is_caught_and_the_run_goes_on_without_overlap(run, pretend, monkeypatch, savings):
    base = tiny.save_model("base", num_hidden_layers=savings.get("host_layers", 2))
    options, start = FLOAT32 | {"base_model": base, "max_steps": 2}, Copier.start
    run.finetune(output_dir="plain", **options)
    pretend()
    force(monkeypatch, **savings)
    monkeypatch.setattr(Copier, "start", lambda *arguments: start(*arguments) and (lambda: None))
    assert "runs without overlapped copies" in run.finetune(**options).err
    assert tiny.distance(tiny.adapter(), tiny.adapter("plain")) < 1e-2


@pytest.mark.selfcheck
@pytest.mark.parametrize(
    ("savings", "error"),
    [
        ({"host_embedding": True}, "a weight changed"),
        ({"host_layers": 2}, "a weight changed"),
        ({"checkpointed_layers": 2, "host_inputs": True}, "the gradient changes"),
    ],
)
def test_a_copy_that_is_wrong_without_any_race_ends_the_job(run, pretend, monkeypatch, savings, error):
    pretend()
    force(monkeypatch, **savings)
    monkeypatch.setattr(Copier, "to_device", lambda copier, tensor: tensor.to(copier.device).flip(-1))
    assert error in run.finetune(status=1).err


@pytest.mark.selfcheck
def test_a_fault_in_the_losses_pieces_is_caught(run, monkeypatch):
    split = torch.Tensor.split

    def flipping(x, sizes, dim=0):
        return split(x.flip(0) if x.ndim == 2 and isinstance(sizes, list) else x, sizes, dim)

    monkeypatch.setattr(torch.Tensor, "split", flipping)
    assert "runs without tiled loss" in run.finetune().err


@pytest.mark.selfcheck
def test_tiles_over_a_module_that_mixes_tokens_are_caught(run, monkeypatch):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    forward, base = mlp.forward, tiny.save_model("base", "gpt2")
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    force(monkeypatch, checkpointed_layers=2)
    assert "runs without tiled layers" in run.finetune(base_model=base, batch_size=16).err


@pytest.fixture
def long_job(monkeypatch):
    """Weights and activations both matter, as at real sizes. The runtime's share is none of a pretend card's."""
    monkeypatch.setitem(estimate._RUNTIME_BYTES, "cuda", 0)
    monkeypatch.setitem(loss.TILE_ELEMENTS, "cuda", 2**16)
    monkeypatch.setitem(tiles.TILE_TOKENS, "cuda", 128)
    monkeypatch.setitem(PROMPT_TOKENS_AT_ONCE, "cuda", 128)  # One tile, as at real sizes.
    base = tiny.save_model("base", hidden_size=256, intermediate_size=1024, num_hidden_layers=8, initializer_range=0.02)
    data = tiny.write_rows("long.jsonl", [{"question": f"{n}" * 1000, "answer": "."} for n in range(2)])
    return {
        "base_model": base,
        "data_path": data,
        "bits": 16,
        "lora_r": 2,
        "val_set_size": 1,
        "max_steps": 1,
        "batch_size": 1,
    }


def assert_stays_within_its_plan(run, cuda, job, in_the_plan):
    outcome = run.finetune(**job)
    assert re.search(in_the_plan, outcome.err) and "memory" not in " ".join(re.findall("note: .*", outcome.err))
    planned = sum(tiny.read_json("run/run.json")["estimated_memory_bytes"].values())
    assert 0.7 * planned < cuda.ledger.peak <= planned


@grid(
    ("mib", "in_the_plan"),
    [(20, "the weights of")],
    rest=[(60, "[1-7] of 8 layers recomputed"), (28, "in tiles; in host memory: the embedding[^w]*\n")],
)
def test_on_a_small_card_the_plan_takes_an_offload_level_and_the_run_stays_under_it(
    run, pretend, long_job, mib, in_the_plan
):
    assert_stays_within_its_plan(run, pretend(memory=mib << 20), long_job | {"val_set_size": 0}, in_the_plan)


@pytest.mark.exhaustive
@pytest.mark.selfcheck
@pytest.mark.report
def test_the_self_check_evaluation_and_samples_stay_under_the_plan_too(run, pretend, long_job):
    assert_stays_within_its_plan(run, pretend(memory=20 << 20), long_job, "the weights of")


@pytest.mark.selfcheck
@grid(
    ("family", "system_tokens", "row_tokens", "rows"),
    [("llama", 400, 60, 16), ("mistral", 0, 1500, 1)],
    rest=[("gemma2", 0, 500, 1)],
)
def test_the_plan_counts_attention_on_a_card_without_flash_attention(
    run, pretend, long_job, family, system_tokens, row_tokens, rows
):
    """A shared prefix is copied for each block, a window needs a mask, and capped scores are held in full."""
    base = tiny.save_model("narrow", family, num_key_value_heads=1, num_hidden_layers=2)
    data = tiny.write_rows("rows.jsonl", [{"question": chr(65 + n) * row_tokens, "answer": "."} for n in range(rows)])
    job = long_job | {"base_model": base, "data_path": data, "batch_size": rows, "val_set_size": 0}
    cuda = pretend(capability=75, memory=1 << 30)
    run.finetune(system_prompt="~" * system_tokens, **job)
    planned = sum(tiny.read_json("run/run.json")["estimated_memory_bytes"].values())
    assert 0.6 * planned < cuda.ledger.peak <= planned


@pytest.fixture
def small_steps(long_job, monkeypatch):
    """A step of one short row, and many such rows held out."""
    monkeypatch.setitem(tiles.TILE_TOKENS, "cuda", 5120)
    data = tiny.write_rows("rows.jsonl", [{"question": chr(65 + n) * 150, "answer": "."} for n in range(26)])
    return long_job | {"data_path": data, "val_set_size": 24, "gradient_checkpointing": True}


@pytest.mark.parametrize("fast", [True, False])
def test_the_estimate_counts_answers_that_take_more_than_a_step(run, pretend, small_steps, monkeypatch, fast):
    monkeypatch.setattr(sampler_check, "_can_replay", lambda policy: False)  # A pretend graph frees no tensor.
    monkeypatch.setattr(Planner, "_while_scoring", lambda *arguments: 0)
    job = small_steps | {"val_metrics": "exact_match", "fast": fast}
    monkeypatch.setattr(Evaluator, "held_out_loss", lambda *arguments, **step: {})
    assert_stays_within_its_plan(run, pretend(memory=1 << 30), job, "more for evaluation")
    estimate = tiny.read_json("run/run.json")["estimated_memory_bytes"]
    assert estimate["more for evaluation"] > sum(estimate.values()) / 3


@pytest.mark.parametrize(("mib", "batches"), [(1024, range(1, 3)), (23, range(4, 13))])
def test_scoring_beside_small_steps_takes_what_memory_allows(run, pretend, small_steps, monkeypatch, mib, batches):
    def score(engine, *arguments):
        results = scored(engine, *arguments)
        assert len(results) in batches
        return results

    scored = Engine.score
    monkeypatch.setattr(Engine, "score", score)
    monkeypatch.setattr(Engine, "sample", lambda *arguments: None)
    monkeypatch.setattr(Planner, "_while_answering", lambda *arguments: 0)
    cuda = pretend(memory=mib << 20)
    outcome = run.finetune(**small_steps)
    assert "out of memory" not in outcome.err
    planned = sum(tiny.read_json("run/run.json")["estimated_memory_bytes"].values())
    assert 0.7 * planned < cuda.ledger.peak <= planned


@grid("objective", ["dpo"], rest=["kto"])
def test_the_references_scores_of_held_out_rows_keep_to_the_limit(run, pretend, small_steps, monkeypatch, objective):
    monkeypatch.setattr(Engine, "sample", lambda *arguments: None)
    pairs = [{"prompt": chr(65 + n) * 150, "chosen": ".", "rejected": "!"} for n in range(26)]
    job = small_steps | {"data_path": tiny.write_rows("pairs.jsonl", pairs), "objective": objective}
    cuda = pretend(memory=1 << 30)
    run.finetune(max_memory="26MiB", **job)
    assert cuda.ledger.peak <= 26 << 20


@pytest.mark.exhaustive
def test_make_gpu_reaches_each_offload_level(run, pretend, long_job, monkeypatch):
    monkeypatch.syspath_prepend(tiny.ROOT / "benchmarks")
    import gpu

    pretend()
    monkeypatch.setattr(gpu.compare, "run", lambda script, *flags: run.finetune_as_typed(*flags, "--lora_r=1"))
    job = gpu.Job(Path(), 1, model=long_job["base_model"], bits=16)
    tiled, with_inputs, with_layers = runs = gpu.savings(job, Path(), 256).values()
    assert "tiled layers" in tiled["fast_path"] and not tiled["plan"]["host_inputs"]
    assert with_inputs["plan"]["host_inputs"] and with_layers["plan"]["host_layers"]
    assert [each["loss"] for each in runs] == pytest.approx([tiled["loss"]] * 3, rel=1e-3)


def test_out_of_memory_steps_down_to_host_memory(run, pretend, long_job):
    pretend(memory=21 << 20)
    outcome = run.finetune(max_memory="27MiB", **long_job | {"val_set_size": 0})
    assert re.search("out of memory in step 1; .* the weights of", outcome.err)


def test_generation_fetches_the_layers_that_do_not_fit(run, pretend, long_job):
    run.finetune(**long_job | {"max_steps": 1, "cutoff_len": 64, "source_max_len": 32, "val_set_size": 0})
    with pretend_cuda.cards():
        roomy = run.generate(lora_weights="run", prompt="Hi", max_new_tokens=4)
    pretend(memory=10 << 20)
    tight = run.generate(lora_weights="run", prompt="Hi", max_new_tokens=4)
    assert tight.out == roomy.out and "copied from host memory" in tight.err and "host" not in roomy.err


@pytest.fixture
def deep_base():
    return tiny.save_model("deep", hidden_size=64, intermediate_size=64, num_hidden_layers=16, num_key_value_heads=4)


def test_keys_and_values_that_the_card_cannot_hold_wait_in_host_memory(run, pretend, long_job, deep_base):
    ask = partial(run.generate, base_model=deep_base, prompt="7" * 1000, max_new_tokens=3)
    with pretend_cuda.cards(memory=4 << 20):  # The cache alone would take that.
        tight = ask()
    assert "keys and values" in tight.err
    pretend()
    assert (roomy := ask()).out == tight.out and "host" not in roomy.err


@pytest.fixture
def crowded_job(long_job):
    """Generation in transformers' loop, with weights and a cache that each fill a small card."""
    base = tiny.save_model("base", "bloom", hidden_size=128, num_hidden_layers=32)
    prompts = tiny.write_rows("prompts.jsonl", [{"prompt": chr(65 + n) * 80} for n in range(16)])
    return {"base_model": base, "prompts_file": prompts, "max_new_tokens": 2, "bits": 16}


def test_where_layers_are_copied_anyway_more_make_room_for_more_rows(run, pretend, crowded_job, monkeypatch):
    batches = []
    generate = padded.PaddedBatches._generate
    monkeypatch.setattr(padded.PaddedBatches, "_generate", lambda *a: batches.append(len(a[1])) or generate(*a))
    pretend(memory=10 << 20)
    outcome = run.generate(**crowded_job)
    assert "layers are copied" in outcome.err
    assert len(batches) <= 6  # With the fewest layers in host memory, each row would run alone.


def test_a_small_host_gets_only_the_layers_that_it_can_hold(run, pretend, crowded_job, monkeypatch):
    pretend(memory=16 << 20)
    available = allocator.available
    host = (3 << 30) + (7 << 20)  # The runtime, and under half of the layers.
    monkeypatch.setattr(
        allocator, "available", lambda device, n: available(device, n) if device.type == "cuda" else host
    )
    outcome = run.generate(**crowded_job)
    assert 5 <= int(re.search(r"(\d+) of 32 layers are copied", outcome.err)[1]) < 16


@pytest.mark.exhaustive
def test_so_do_those_of_the_reports_samples(run, pretend, long_job, deep_base):
    pretend(memory=4 << 20)
    notices = run.finetune(**long_job | {"base_model": deep_base, "lora_target_modules": "v_proj"}).err
    assert "keys and values" in notices and "no memory" not in notices


def test_too_little_host_memory_is_refused_with_advice(run, pretend, long_job, monkeypatch):
    pretend(memory=20 << 20)
    available = allocator.available
    monkeypatch.setattr(
        allocator, "available", lambda device, ranks: available(device, ranks) if device.type == "cuda" else 1 << 30
    )
    for trains in (True, False):
        error = run.finetune(status=2, do_train=trains, **long_job).err
        assert re.search(r"needs about 3\.\d+ GiB of host memory, and 1.00 GiB is free.*What would help", error)


@pytest.mark.parametrize(
    ("family", "in_pieces"), [("llama", True), ("qwen3_5", True), ("nemotron_h", True), ("phi3", False)]
)
def test_a_long_prompt_is_read_in_pieces_where_that_gives_the_same_answer(run, monkeypatch, family, in_pieces):
    if family == "phi3":
        scales = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
        base = tiny.save_model("base", family, original_max_position_embeddings=32, rope_parameters=scales)
    else:
        base = run.model if family == "llama" else zoo.save(family, Path("base"), tiny.chat_tokenizer())
    ask = partial(run.generate, base_model=base, prompt="What is the sum of 1 and 2? " * 9, max_new_tokens=6)
    whole, widths = ask().out, []

    def note(module, inputs):
        widths.extend([inputs[0].numel()] if isinstance(module, torch.nn.Embedding) else [])

    monkeypatch.setattr(tiles, "TILE_TOKENS", dict.fromkeys(tiles.TILE_TOKENS, 16))
    for device in PROMPT_TOKENS_AT_ONCE:
        monkeypatch.setitem(PROMPT_TOKENS_AT_ONCE, device, 16)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        assert ask().out == whole and (max(widths) == 16) == in_pieces
