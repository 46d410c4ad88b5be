"""Training, sampling and exporting with pictures, against each family's own processor and class under stock PEFT."""

import re
import shutil
import signal
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import seeing
import tiny
import torch
import zoo
from grids import grid
from peft import PeftModel
from processes import Ranks, finish
from rollouts import SHOWING_THE_GRADIENT, at_checkpoint, dumped, gradient_error, grpo

from nibbletune.export.merge import Merge
from nibbletune.io import files
from nibbletune.vision import towers
from nibbletune.vision.sight import Sight

TWO_STEPS = {"batch_size": 6, "max_steps": 2, "bits": 16, "learning_rate": 3e-3}


@pytest.fixture
def options(seeing_models):
    return {"base_model": seeing_models("qwen3_vl"), "data_path": seeing.write(), **tiny.FLOAT32}


@pytest.fixture
def looks(monkeypatch):
    """The name of each picture that a tower has run on."""
    seen = []
    features_of = towers.RunningTower._features_of

    def noting(tower, picture):
        seen.append(Path(picture.path).name)
        return features_of(tower, picture)

    monkeypatch.setattr(towers.RunningTower, "_features_of", noting)
    return seen


def assert_second_step_is_stock(base, bits=16):
    policy = at_checkpoint(zoo.stock(base, bits), 1)
    loss = seeing.stock_loss(policy, base, seeing.rows())
    assert tiny.metrics()[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert gradient_error(2, policy, loss) < 1e-3
    swapped = [row | {"images": ["1.png"] * len(row["images"])} for row in seeing.rows()[:3]] + seeing.rows()[3:]
    policy.zero_grad()
    assert gradient_error(2, policy, seeing.stock_loss(policy, base, swapped)) > 1e-2  # So the pictures matter.


def answers_of(run, **options):
    printed = run.generate(prompts_file="data/rows.jsonl", max_new_tokens=6, **options).out
    return [line["answer"] for line in seeing.lines(printed)]


@pytest.mark.selfcheck
@grid("family", ["smolvlm", "gemma3"], rest=seeing.FAMILIES)
def test_each_family_trains_answers_and_exports_as_its_own_class(run, seeing_models, family):
    base = seeing_models(family)
    trained = run.finetune(base_model=base, data_path=seeing.write(), **TWO_STEPS, **SHOWING_THE_GRADIENT)
    assert "runs without" not in trained.err and "shared prefixes" in tiny.read_json("run/run.json")["fast_path"]
    assert_second_step_is_stock(base)

    policy = PeftModel.from_pretrained(zoo.stock(base), "run")
    expected = [seeing.stock_answer(policy, base, row) for row in seeing.rows()]
    assert answers_of(run, lora_weights="run") == expected

    run.export(dtype="float32")
    exported = zoo.stock("export")
    assert [seeing.stock_answer(exported, "export", row) for row in seeing.rows()] == expected


@grid(
    ("family", "flags"),
    [("qwen3_vl", {"fast": False})],
    rest=[
        (family, flags)
        for family in seeing.FAMILIES
        for flags in ({"fast": False}, {"bits": 4, "gradient_checkpointing": True})
    ],
)
def test_so_do_padded_batches_and_four_bits(run, seeing_models, family, flags):
    base = seeing_models(family)
    run.finetune(base_model=base, data_path=seeing.write(), **TWO_STEPS | flags, **SHOWING_THE_GRADIENT)
    assert_second_step_is_stock(base, flags.get("bits", 16))


@pytest.mark.selfcheck
@grid("family", ["qwen3_vl"], rest=seeing.FAMILIES)
def test_an_adapted_tower_has_stock_gradients_and_is_merged(run, seeing_models, family):
    base = seeing_models(family)
    flags = TWO_STEPS | {"bits": 4, "train_vision": True}
    trained = run.finetune(base_model=base, data_path=seeing.write(), **flags, **SHOWING_THE_GRADIENT)
    assert "without packing" not in trained.err and "got no gradient" not in trained.err
    assert any(re.search("vis.*lora_B", key) and value.any() for key, value in tiny.adapter().items())
    assert_second_step_is_stock(base, bits=4)

    policy = PeftModel.from_pretrained(zoo.stock(base, bits=4), "run")
    expected = [seeing.stock_answer(policy, base, row) for row in seeing.rows()]
    assert answers_of(run, lora_weights="run") == expected
    run.export(dtype="float32")
    with torch.no_grad():
        merged = seeing.stock_loss(zoo.stock("export"), "export", seeing.rows())
        assert merged.item() == pytest.approx(seeing.stock_loss(policy, base, seeing.rows()).item(), rel=1e-4)


def test_a_frozen_tower_sees_each_picture_once_and_a_step_computes_its_tokens_once(run, options, looks, monkeypatch):
    shutil.copy("data/0.png", "data/copy.png")
    rows = [{"image": name, "question": f"And {n}?", "answer": "So."} for name in ("0.png", "copy.png") for n in (1, 2)]
    rows += [{"image": "1.png", "question": f"And {n}?", "answer": "No."} for n in range(4)]
    tiny.write_rows(options["data_path"], rows)
    shown = []
    inputs = Sight.inputs
    monkeypatch.setattr(
        Sight, "inputs", lambda sight, ids, *more, **named: shown.append(ids) or inputs(sight, ids, *more, **named)
    )
    run.finetune(**options, cache_dir="cache", max_steps=4)
    assert len(looks) == 3 and {"1.png", "the built-in picture"} < set(looks)
    in_steps = [ids[ids < 0] for ids in shown if (ids < 0).sum() == 6]  # The built-in picture is larger.
    assert len(in_steps) == 4 and all(len(np.unique(ids)) == 6 for ids in in_steps)

    run.finetune(**options, cache_dir="cache", output_dir="again", max_steps=4)
    run.export(cache_dir="cache")
    assert len(looks) == 3 and tiny.distance(tiny.adapter(), tiny.adapter("again")) == 0

    for path in Path("cache").rglob("features/*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-8])
    run.finetune(**options, cache_dir="cache", output_dir="damaged", max_steps=4)
    assert len(looks) == 6 and tiny.distance(tiny.adapter(), tiny.adapter("damaged")) == 0


def test_a_short_run_and_an_evaluation_look_only_at_their_own_pictures(run, options, looks):
    rows = [{"image": seeing.draw(f"data/{n}.png", n).name, "question": "What?", "answer": "So."} for n in range(12)]
    tiny.write_rows(options["data_path"], rows)
    run.finetune(**options, cache_dir="cache", max_steps=1, batch_size=2, val_set_size=3)
    assert len(looks) == 2 + 3 + 1  # With the built-in picture.
    run.finetune_as_typed("--do_train=False", "--lora_weights=run", "--cache_dir=another")
    assert len(looks) == 6 + 3 + 1


def test_a_disk_that_cannot_hold_the_features_is_found_before_the_tower_runs(run, options, looks, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage._replace(free=1000 if "features" in str(path) else 2**40)
    )
    assert "--cache_dir" in run.finetune(**options, cache_dir="cache", status=2).err and not looks


def test_dpo_has_the_stock_gradient(run, options):
    base = options["base_model"]
    rows = seeing.rows()
    pairs = [
        {"prompt": row["question"], "images": row["images"], "chosen": row["answer"], "rejected": "No."} for row in rows
    ]
    tiny.write_rows(options["data_path"], pairs)
    run.finetune(**options | TWO_STEPS | SHOWING_THE_GRADIENT, objective="dpo")
    policy = at_checkpoint(zoo.stock(base), 1)

    def margin(model, row):
        inputs = seeing.prompt_inputs(base, row)
        chosen, rejected = (
            seeing.logprobs(model, inputs, seeing.answer_ids(base, text)) for text in (row["answer"], "No.")
        )
        return chosen.sum() - rejected.sum()

    reference = zoo.stock(base).requires_grad_(False)
    margins = torch.stack([margin(policy, row) - margin(reference, row) for row in rows])
    assert gradient_error(2, policy, -torch.nn.functional.logsigmoid(0.1 * margins).mean()) < 1e-3


@grid("family", ["qwen3_vl"], rest=seeing.FAMILIES)
def test_grpo_samples_what_it_trains_and_has_the_stock_gradient(run, seeing_models, family):
    base = seeing_models(family)
    run.finetune(
        **grpo(base_model=base, data_path=seeing.write(), bits=16, batch_size=6, top_k=20), **SHOWING_THE_GRADIENT
    )
    assert tiny.metrics()[1]["sampler_gap"] < 1e-3
    policy = at_checkpoint(zoo.stock(base), 1)
    rollouts = dumped(step=2)
    total = 0
    for line in rollouts:
        inputs = seeing.prompt_inputs(base, seeing.rows()[line["row"]])
        assert line["prompt_ids"] == inputs["input_ids"][0].tolist()
        group = np.array([other["reward"] for other in rollouts if other["row"] == line["row"]])
        advantage = (line["reward"] - group.mean()) / (group.std(ddof=1) + 1e-4)
        total -= advantage * seeing.logprobs(policy, inputs, line["completion_ids"]).sum()
    assert gradient_error(2, policy, total / sum(len(line["completion_ids"]) for line in rollouts)) < 1e-3


def test_a_placeholder_that_the_model_writes_does_not_end_the_run(run, options, monkeypatch):
    placeholder = tiny.read_json(options["base_model"] / "config.json")["image_token_id"]

    def draw(scores, drafts):
        return torch.tensor([draft.random.choice([placeholder, 30, 31]) for draft in drafts])

    monkeypatch.setattr("nibbletune.sampling.drafts._draw", draw)
    run.finetune(**grpo(**options))
    assert any(placeholder in line["completion_ids"] for line in dumped())
    assert tiny.metrics()[1]["sampler_gap"] < 1e-3


@grid("flags", [{"fsdp": True, "train_vision": True}], rest=[{}, {"fsdp": True}, {"train_vision": True}])
def test_ranks_agree_with_one_though_some_have_no_picture(run, options, flags):
    options |= {"batch_size": 2, "max_steps": 3, "val_set_size": 1, "learning_rate": 1e-3, "output_dir": "run"}
    finish(2, options | flags | {"cache_dir": "cache"})
    run.finetune(**options | flags | {"output_dir": "alone", "fsdp": None})
    assert tiny.distance(tiny.adapter(), tiny.adapter("alone")) < 1e-4


def test_a_killed_run_resumes_bit_for_bit_and_not_on_another_picture(run, options):
    options |= {"batch_size": 2, "max_steps": 16, "save_steps": 1, "val_set_size": 0, "lora_dropout": 0.1}
    finish(1, options | {"output_dir": "whole"})
    with Ranks(1, options | {"output_dir": "run"}) as job:
        job.reach(3)
        job.signal(0, signal.SIGKILL)
        job.end(-signal.SIGKILL)
    seeing.draw("data/1.png", seed=9)
    assert (
        "differs from it in the tokenized data"
        in run.finetune_as_typed(*tiny.as_flags(options), "--output_dir=run", status=2).err
    )
    seeing.write()
    assert "Resuming" in finish(1, options | {"output_dir": "run", "cache_dir": "another"})
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) == 0


@grid(
    ("family", "pixels"),
    [("qwen3_vl", 64**2)],
    rest=[("smolvlm", 64**2), ("mistral3", 64**2), ("muse_glimmer", 56**2), ("gemma4", 1)],
)
def test_max_pixels_holds_in_training_in_generation_and_in_the_export(run, seeing_models, family, pixels):
    base = seeing_models(family)
    row = seeing.rows()[-1]
    tiny.write_rows("data/rows.jsonl", [row])
    (example,), _ = run.examples("data/rows.jsonl", base_model=base, max_pixels=pixels)
    run.finetune(base_model=base, data_path="data/rows.jsonl", max_pixels=pixels, bits=16)
    run.export(dtype="float32")
    served = seeing.prompt_inputs("export", row)["input_ids"][0].tolist()
    assert example["input_ids"][: len(served)] == served
    assert len(served) < seeing.prompt_inputs(base, row)["input_ids"].shape[1]
    expected = seeing.stock_answer(zoo.stock("export"), "export", row)
    assert answers_of(run, lora_weights="run") == answers_of(run, base_model="export") == [expected]


def test_one_prompt_and_the_chat_take_pictures(run, options, monkeypatch):
    base = options["base_model"]
    row = seeing.rows()[-1]
    expected = seeing.stock_answer(zoo.stock(base), base, row)
    asked = {"base_model": base, "max_new_tokens": 6}
    question = row["question"].removeprefix("<image>")
    assert run.generate(**asked, prompt=question, image="data/2.png").out == f"{expected}\n"
    assert "missing" in run.generate(**asked, prompt=question, image="none.png", status=2).err
    assert "cannot see" in run.generate(base_model=run.model, prompt=question, image="data/2.png", status=2).err
    tiny.write_rows("scans.jsonl", [{"path": "data/2.png", "question": question}])
    assert "--columns image=path" in run.generate(**asked, prompts_file="scans.jsonl", status=2).err
    penalized = seeing.stock_answer(zoo.stock(base), base, row, repetition_penalty=3.0)
    assert run.generate(**asked, prompt=question, image="data/2.png", repetition_penalty=3).out == f"{penalized}\n"

    typed = ["/image none.png", "/image 'data/2.png'", question, "/reset", question]
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("nibbletune.generation.terminal_chat._typed_messages", lambda: typed)
    chat = run.generate(**asked)
    blind = seeing.stock_answer(zoo.stock(base), base, {"question": question, "images": []})
    assert chat.out == f"{expected}\n{blind}\n" and expected != blind and "none.png is missing" in chat.err


def test_the_code_in_the_exports_card_asks_about_a_picture(run, options, capsys):
    run.finetune(**options)
    run.export(dtype="float32")
    shutil.copy("data/0.png", "picture.png")
    (code,) = re.findall("```python\n(.*?)```", Path("export/README.md").read_text(), re.DOTALL)
    exec(code.replace("=256", "=6"))
    printed = capsys.readouterr().out
    row = {"question": "<image>YOUR PROMPT", "images": ["0.png"]}
    assert printed == seeing.stock_answer(zoo.stock("export"), "export", row) + "\n"


def test_the_exports_check_fails_on_another_tower(run, options, monkeypatch):
    run.finetune(**options)
    passed_through = Merge._passed_through
    monkeypatch.setattr(Merge, "_passed_through", lambda *arguments: -passed_through(*arguments))
    assert "not the trained one" in run.export(status=1).err


def test_held_out_pictures_are_scored_and_shown_and_never_trained(run, options):
    rows = [
        {"image": seeing.draw(f"data/{number}.png", number).name, "question": question, "answer": "So."}
        for number in range(5)
        for question in ("What?", "Why?", "How?")
    ]
    tiny.write_rows(options["data_path"], rows)
    examples, dry_run = run.examples(options["data_path"], base_model=options["base_model"], val_set_size=3)
    assert len({example["images"][0] for example in examples}) == 4
    assert re.search(r"96 by 64 +6 tokens", dry_run.out) and "(6 picture tokens)" in dry_run.out
    run.finetune(**options, val_set_size=3)
    assert tiny.read_json("run/run.json")["results"]["eval_examples"] == 3
    assert '<img src="data:image/jpeg;base64,' in Path("run/report.html").read_text()


def test_positions_that_are_not_the_models_own_are_refused(run, options, monkeypatch):
    monkeypatch.setattr(Sight, "shifts", lambda sight, ids: np.zeros(ids.shape, np.int64))
    assert "takes pictures in a way that we do not know" in run.finetune(**options, status=2).err


def test_what_cannot_work_with_pictures_is_refused_before_any_weight_loads(run, options):
    def refusal(**changes):
        return run.finetune("--dry_run", **options | changes, status=2).err

    assert "cannot see" in refusal(base_model=run.model)
    assert "can see" in refusal(base_model=run.model, train_vision=True)
    assert "rows with pictures" in refusal(data_path=run.data, train_vision=True)
    assert "no place for its pictures" in refusal(prompt_type="alpaca")
    assert "--teacher" in refusal(objective="distill", teacher=options["base_model"])


@pytest.mark.exhaustive
def test_w4a16_is_calibrated_and_measured_on_rows_with_pictures(run, options, looks):
    run.finetune(**options, val_set_size=2)
    looks.clear()
    run.export(compressed_tensors="w4a16", cache_dir="empty")
    assert {"0.png", "1.png", "2.png"} < set(looks)
    assert tiny.read_json("export/export.json")["compressed_tensors"]["eval_kl"] < 0.1


def test_a_run_that_skipped_its_pictures_before_they_could_be_read_still_resumes(run, options, monkeypatch):
    options |= {"skip_bad_rows": True, "lr_scheduler_type": "constant", "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr("nibbletune.train.data_setup.open_gallery", lambda *arguments: None)
        run.finetune(**options, max_steps=1)
    for path in Path("run").rglob("run.json"):
        record = tiny.read_json(path)
        del record["picture_rows"], record["conventions"]["reads_pictures"]
        files.write_json(path, record)
    tiny.edit_json("run/checkpoint-1/checksums.json", **{"run.json": files.checksum(Path("run/checkpoint-1/run.json"))})
    resumed = run.finetune(**options, max_steps=2, resume_from_checkpoint="run").err
    assert "Resuming" in resumed and "5 skipped" in resumed


@pytest.mark.selfcheck
@grid(("family", "flags"), [], rest=product(["qwen3_vl", "smolvlm"], [{}, {"train_vision": True}]))
def test_the_whole_way_on_a_gpu(run, gpu, seeing_models, family, flags):
    """Not with Gemma, whose own masks need vmap, which a pretend GPU lacks."""
    base = seeing_models(family)
    trained = run.finetune(base_model=base, data_path=seeing.write(), val_set_size=1, **flags).err
    assert "on cuda:0" in trained and "runs without" not in trained
    run.export()
    assert tiny.read_json("export/export.json")["top1_agreement"] > 0.8
    assert len(answers_of(run, lora_weights="run")) == len(seeing.rows())
