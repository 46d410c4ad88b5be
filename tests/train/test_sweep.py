"""--sweep, and runs that take their options from a record."""

import json
import re
import shlex
import weakref
from pathlib import Path

import processes
import pytest
import tiny
from grids import grid

import export_hf_checkpoint
from nibbletune.base.tensor_files import WeightFiles
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.data import cache
from nibbletune.model.adapted import AdaptedModel
from nibbletune.train.loop import Trainer
from nibbletune.train.sweep import Sweep

SWEEP = "--sweep", "lr=1e-3,1e-2", "lora_r=2,4"
OPTIONS = {"val_set_size": 4, "lora_dropout": 0.1, "learning_rate": None}


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


@pytest.mark.selfcheck
@grid(("family", "more"), [("llama_tied", {})], rest=[("mixtral", {}), ("qwen2", {"bits": 16, "lora_bias": "all"})])
def test_each_trial_is_the_run_that_its_flags_give_and_the_base_is_read_once(run, models, monkeypatch, family, more):
    options = OPTIONS | more | {"base_model": models(family), "cache_dir": "cache"}
    reads, tokenized = counting(monkeypatch, WeightFiles, "_read_hashing"), counting(monkeypatch, cache, "_write")
    out = run.finetune(*SWEEP, **options).out
    matrices = [name for _, name in reads if re.search(r"(proj|w\d|embed_tokens)\.weight", name)]
    assert len(matrices) == len(set(matrices)) > 10 and len(tokenized) == 1
    run.finetune(**options | {"learning_rate": 1e-2, "lora_r": 4, "output_dir": "alone"})
    last = "run/learning_rate-0.01.lora_r-4"
    assert tiny.distance(tiny.adapter(last), tiny.adapter("alone")) == 0
    swept, alone = (tiny.read_json(f"{folder}/run.json") for folder in (last, "alone"))
    assert (
        swept["options"] | {"output_dir": "alone"} == alone["options"]
        and swept["base_checksum"] == alone["base_checksum"]
    )

    losses = {path.parent: tiny.read_json(path)["results"]["eval_loss"] for path in Path("run").glob("*/run.json")}
    assert [float(row.split()[2]) for row in out.splitlines()[1:5]] == pytest.approx(sorted(losses.values()), abs=1e-4)
    words = shlex.split(out[out.index("--lora_weights") :])
    assert Path(words[1]) == min(losses, key=losses.get) and export_hf_checkpoint.main(words) == 0


@pytest.mark.report
def test_the_report_overlays_the_trials_curves(run):
    run.finetune("--sweep", "lora_r=2,4", max_steps=1, val_set_size=1)
    chart = Path("run/report.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    assert "lora_r=2" in chart and "lora_r=4" in chart


def test_a_killed_sweep_resumes_and_another_is_refused(run, monkeypatch):
    sweep, options, step = ("--sweep", "lora_r=2,4"), OPTIONS | {"save_steps": 1}, Trainer._step
    run.finetune(*sweep, **options, output_dir="whole")

    def dying(trainer, number):
        if (trainer.run_dir.path.name, number) == ("lora_r-4", 3):
            raise KeyboardInterrupt
        return step(trainer, number)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", dying)
        run.finetune(*sweep, **options, status=130)
    assert "in --max_steps" in run.finetune(*sweep, **options, max_steps=4, status=2).err
    other = tiny.write_rows("other.jsonl", tiny.sums(39))
    assert "in the tokenized data" in run.finetune(*sweep, **options, data_path=other, status=2).err
    said = run.finetune(*sweep, **options).err
    assert said.count("finished earlier") == 1 and "Resuming from run/lora_r-4/checkpoint-2" in said
    assert tiny.distance(tiny.adapter("run/lora_r-4"), tiny.adapter("whole/lora_r-4")) == 0
    again = "--sweep", "lora_rank=2", "--overwrite_output_dir"
    assert "would delete" in run.finetune(*again, **options, lora_weights="run/lora_r-2", status=2).err
    assert "finished earlier" not in run.finetune(*again, **options, max_steps=1).err and tiny.adapter("run/lora_r-4")


@pytest.mark.selfcheck
def test_a_trial_that_diverges_or_needs_other_weights_does_not_end_the_sweep(run, monkeypatch):
    gradient, models, load = Trainer._gradient, weakref.WeakSet(), AdaptedModel.load

    def alone(model, *given):
        assert not models
        models.add(model.module)
        load(model, *given)

    monkeypatch.setattr(AdaptedModel, "load", alone)

    def diverging_in_8_bits(trainer, *given):
        reduction = gradient(trainer, *given)
        if trainer.engine.policy.model.precision.bits == 8:
            reduction.figures["loss"] = float("nan")
        return reduction

    monkeypatch.setattr(Trainer, "_gradient", diverging_in_8_bits)
    outcome = run.finetune("--sweep", "bits=4,8,16", **OPTIONS)
    assert re.search(r"\n8 +failed", outcome.out) and "loaded again" in outcome.err


def test_a_sweep_on_two_sharded_ranks(run):
    options = OPTIONS | {
        "base_model": run.model,
        "data_path": run.data,
        "max_steps": 2,
        "batch_size": 4,
        "lora_dropout": 0,
    }
    processes.finish(2, options | {"sweep": "lora_r=2,4", "fsdp": True, "output_dir": "sweep"})
    run.finetune(**options, lora_r=4)
    assert tiny.distance(tiny.adapter("sweep/lora_r-4"), tiny.adapter()) < 1e-3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sweep lora_r=0,4 output_dir=a,b seed", "3 problems"),
        ("--sweep lora_r=4,4", "twice"),
        ("--sweep lr=1e-4,3", "minus sign"),
        ("--sweep lora_r=4 --val_set_size 0", "held-out"),
        ("--sweep lora_r=4 --push_to_hub me/it", "for one run"),
        ("--sweep seed=" + ",".join(map(str, range(1001))), "the limit is 1,000"),
    ],
    ids=range(6),
)
def test_a_bad_sweep_is_refused_before_its_first_trial(run, line, message):
    assert message in run.finetune_as_typed(*line.split(), status=2).err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "typed", "values"),
    [
        ("lora_target_modules", "[q_proj,v_proj],o_proj", [("q_proj", "v_proj"), ("o_proj",)]),
        ("special_tokens", '["<a>","<b>"],[PAD]', [("<a>", "<b>"), ("[PAD]",)]),
        ("system_prompt", """It's so,"Be brief, and kind.",It's not""", ["It's so", "Be brief, and kind.", "It's not"]),
        ("data_path", "a.jsonl,b.jsonl", ["a.jsonl", "b.jsonl"]),
        ("chat_template_kwargs", '{"a": false, "b": 1},{"a": true}', [{"a": False, "b": 1}, {"a": True}]),
    ],
)
def test_a_swept_value_may_hold_commas(name, typed, values):
    Path("c.yaml").write_text(json.dumps({"sweep": {name: values}}))
    for argv, keywords in (
        (["--sweep", f"{name}={typed}"], {}),
        (["--config=c.yaml"], {}),
        ([], {"sweep": {name: values}}),
    ):
        swept = [trial.values[name] for trial in Sweep(flags.parse(TrainConfig, argv, "", None, keywords)).trials]
        assert swept == [json.dumps(value) if isinstance(value, dict) else value for value in values]


@pytest.mark.parametrize(
    ("setting", "warns"), [("train_on_inputs=False,True", True), ("max_train_samples=8,12", False)]
)
def test_a_sweep_says_when_its_losses_do_not_compare(run, setting, warns):
    held_out = tiny.write_rows("held.jsonl", tiny.sums(3))
    said = run.finetune("--sweep", setting, valid_path=held_out, val_set_size=None, max_steps=1).err
    assert ("may not compare" in said) == warns


def test_a_run_goes_on_from_its_record_and_says_what_the_rate_does(run):
    options = {
        "lora_r": 4,
        "bits": 8,
        "system_prompt": "Be brief.",
        "batch_size": 12,
        "val_set_size": 4,
        "trust_remote_code": True,
    }
    run.finetune(**options, max_steps=2)
    run.finetune(**options, max_steps=None, num_epochs=2, output_dir="whole", resume_from_checkpoint="run")
    said = run.finetune_as_typed("--resume_from_checkpoint", "run", "--num_epochs", "2").err
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) == 0
    rates = [line["learning_rate"] for line in tiny.metrics()]
    assert (
        len(rates) == 6
        and f"was {rates[1]:.2g} at step 2, goes on at {rates[2]:.2g}, and ends at {rates[5]:.2g}" in said
    )
    assert not tiny.read_json("run/run.json")["options"]["trust_remote_code"]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_run_is_evaluated_on_its_own_held_out_rows(run, objective):
    tiny.write_rows("data.jsonl", rows := tiny.pairs(12))
    run.finetune(data_path="data.jsonl", val_set_size=9, seed=7, cutoff_len=48, objective=objective)
    outcome = run.finetune_as_typed("--do_train", "False", "--lora_weights", "run")
    assert re.search(f"held-out loss +{tiny.read_json('run/run.json')['results']['eval_loss']:.4f}", outcome.out)
    assert "not the rows" not in outcome.err
    run.finetune(output_dir="all", data_path="data.jsonl", do_eval=False, val_set_size=None, max_steps=1)
    assert "needs held-out" in run.finetune_as_typed("--do_train=False", "--lora_weights=all", status=2).err
    tiny.write_rows("data.jsonl", rows[::-1])
    assert "not the rows that it held out" in run.finetune_as_typed("--do_train=False", "--lora_weights=run").err
