"""--val_metrics FILE.py:NAME, and ranking by a score."""

import json
from pathlib import Path

import pytest
import tiny
from answering import dictate
from processes import finish

import finetune
import generate
from nibbletune.io.errors import UsageError

RECORDING = """
import json

def seen(**arguments):
    with open("calls.jsonl", "a") as file:
        print(json.dumps(arguments), file=file)
    return [None if level == 0 else level / 2 for level in arguments["level"]]
"""
BY_CALL = """
from pathlib import Path

def quality(completions, **others):
    calls = Path("calls")
    calls.write_text(calls.read_text() + "x" if calls.exists() else "")
    return [VALUES[len(calls.read_text())]] * len(completions)
"""


def results(folder="run"):
    return tiny.read_json(Path(folder, "run.json"))["results"]


@pytest.fixture
def options(run):
    rows = [row | {"level": number % 3} for number, row in enumerate(tiny.short_sums(12))]
    return {"data_path": tiny.write_rows("data.jsonl", rows), "val_set_size": 4, "max_steps": 1}


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_function_gets_what_trl_gives_a_reward_function(run, options, is_chat):
    Path("Mine.py").write_text(RECORDING)
    questions = [{"role": "user", "content": f"What is {level}?"} for level in range(3)]
    prompts = [[turn] if is_chat else turn["content"] for turn in questions]
    answer = [{"role": "assistant", "content": "So."}] if is_chat else "So."
    rows = [{"prompt": prompt, "completion": answer, "level": level} for level, prompt in enumerate(prompts)]
    held_out = tiny.write_rows("held.jsonl", rows)
    run.finetune(**options | {"valid_path": held_out, "val_set_size": None, "val_metrics": "Mine.py:seen"})

    last = json.loads(Path("calls.jsonl").read_text().splitlines()[-1])
    assert (last["prompts"], last["level"], last["reference"]) == (prompts, [0, 1, 2], ["So."] * 3)
    texts = [completion[0]["content"] if is_chat else completion for completion in last["completions"]]
    assert texts == [tiny.chat_tokenizer().decode(ids).removesuffix("<|im_end|>") for ids in last["completion_ids"]]
    assert (results()["eval_seen"], results()["eval_examples"]) == (0.75, 3)

    scored = run.generate(lora_weights="run", prompts_file=held_out, val_metrics="Mine.py:seen", max_new_tokens=2)
    assert "seen           0.7500" in scored.err
    assert json.loads(Path("calls.jsonl").read_text().splitlines()[-1])["prompts"] == prompts


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("def f(completions):\n    return 1 / 0", "m.py:f raised ZeroDivisionError in "),
        ("def f(completions):\n    return [1]", "m.py:f returned 1 value for 4 completions"),
        ("def f(completions):\n    return 0.5", "m.py:f returned 0.5 for 4 completions"),
        ("def f(completions):\n    return ['yes'] * 4", "m.py:f returned 'yes' for data.jsonl, line"),
        ("def f(completions):\n    return [float('inf')] * 4", "m.py:f returned inf"),
        ("import json\ndef f(completions):\n    json.loads('{')", "m.py, line 3, for data.jsonl, line"),
        ("def f(completions):\n    completions[0][0]['content']", "so is its completion"),
        ("def f(completions, gold):\n    pass", "m.py:f takes `gold`, which is no column"),
        ("def g(completions):\n    pass", "cannot import --val_metrics m.py:f: AttributeError"),
        ("import nowhere", "cannot import --val_metrics m.py:f: ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_is_named_before_any_weight_is_read(run, options, source, named):
    Path("m.py").write_text(source)
    assert named in run.finetune(**options, val_metrics="m.py:f", status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"val_metrics": "exactmatch"}, "cannot be 'exactmatch'"),
        ({"val_metrics": "m.py"}, "Write it as FILE.py:NAME"),
        ({"val_metrics": "missing.py:f"}, "there is no file missing.py"),
        ({"val_metrics": "none,bleu"}, "conflicts with the others"),
        ({"val_metrics": "exact_match,m.py:exact_match"}, "two scores that are called exact_match"),
        ({"val_metrics": "m.py:loss"}, "eval_loss is taken"),
        ({"val_metrics": "equal_json"}, "equal_json has no reference"),
        ({"metric_for_best_model": "accuracy"}, "Choose from loss, perplexity, token_accuracy"),
    ],
)
def test_a_metric_that_cannot_be_is_refused(run, options, flags, named):
    Path("m.py").write_text("exact_match = loss = len")
    assert named in run.finetune(**options, **flags, status=2).err


def test_a_function_that_fails_on_real_answers_stops_a_run_only_before_its_first_step(run, options):
    Path("m.py").write_text(BY_CALL + "VALUES = [1]")
    assert "raised IndexError" in run.finetune(**options, val_metrics="m.py:quality", status=2).err
    assert not tiny.metrics()
    Path("calls").unlink()
    Path("m.py").write_text(BY_CALL + "VALUES = [1, 1]")
    assert "goes on without that score" in run.finetune(**options, val_metrics="m.py:quality").err
    assert "eval_quality" not in results() and results()["eval_quality_before"] == 1


def test_a_column_that_a_function_names_need_not_be_trained(run, options):
    Path("m.py").write_text("def f(completions, gold):\n    return [len(text) for text in gold]")
    rows = [row | {"gold": "A text that only the metric reads, at length."} for row in tiny.short_sums(12)]
    tiny.write_rows("data.jsonl", rows)
    assert "'gold' would not be trained" in run.finetune(**options, status=2).err
    run.finetune(**options, val_metrics="m.py:f")
    assert results()["eval_f"] == len(rows[0]["gold"])
    run.finetune_as_typed("--do_train=False", "--lora_weights=run")


def test_a_record_never_runs_code(run, options):
    Path("m.py").write_text("def f(completions):\n    return [1] * len(completions)")
    run.finetune(**options, val_metrics="m.py:f")
    Path("m.py").write_text("open('ran', 'w')")
    resume = ("--resume_from_checkpoint=run", "--max_steps=2")
    assert "Add --val_metrics m.py:f, or --val_metrics none" in run.finetune_as_typed(*resume, status=2).err
    run.finetune_as_typed(*resume, "--val_metrics=none")
    run.finetune_as_typed("--do_train=False", "--lora_weights=run")
    assert not Path("ran").exists()


def test_python_takes_functions_themselves(run, options, capsys):
    async def is_even(level, **others):
        return [number % 2 == 0 for number in level]

    def length(completions):
        return [len(text) for text in completions]

    options |= {"base_model": run.model, "valid_path": "data.jsonl", "val_set_size": None}
    scores = finetune.finetune(**options, val_metrics=[is_even, "exact_match"])
    assert [scores[f"eval_{name}"] for name in ("is_even_right", "is_even_total", "exact_match_right")] == [8, 12, 0]
    (result,) = generate.generate(prompts_file=["Hi"], val_metrics=length, max_new_tokens=3)
    assert f"length         {len(result['answer'])}.0000" in capsys.readouterr().err
    with pytest.raises(UsageError, match="two functions of one name"):
        finetune.finetune(**options, val_metrics=[lambda completions: [], lambda completions: []])


@pytest.mark.parametrize(("greater", "best", "last"), [(None, 2, 4), (False, 1, 3)])
def test_early_stopping_and_the_best_adapter_go_by_a_score(run, options, greater, best, last):
    Path("m.py").write_text(BY_CALL + "VALUES = [0, 0, 0.2, 0.7, 0.5, 0.6, 0.7]")
    options |= {"max_steps": 9, "eval_steps": 1, "early_stopping_patience": 2, "load_best_model_at_end": True}
    options |= {"val_metrics": "m.py:quality", "metric_for_best_model": "eval_quality", "greater_is_better": greater}
    assert "the held-out quality has stopped improving" in run.finetune(**options).err
    assert (results()["best_step"], results()["steps"]) == (best, last)
    assert tiny.distance(tiny.adapter(), tiny.adapter(f"run/checkpoint-{best}")) == 0


def test_a_score_that_is_missing_neither_ranks_nor_ends_the_run(run, options):
    options |= {"max_steps": 4, "eval_steps": 1, "early_stopping_patience": 1, "load_best_model_at_end": True}
    options |= {"val_metrics": "m.py:quality", "metric_for_best_model": "quality"}
    Path("m.py").write_text(BY_CALL + "VALUES = [None, float('nan')]")
    assert "quality gives no score, so it cannot rank" in run.finetune(**options, status=2).err
    Path("calls").unlink()
    Path("m.py").write_text(BY_CALL + "VALUES = [0, 0, 0.2, 'fault', 'fault', 0.3]")
    assert "2 evaluations had no held-out quality" in run.finetune(**options).err
    assert results()["best_step"] == 4


@pytest.mark.parametrize(
    ("value", "counts"), [("float(text == wanted)", True), ("text != wanted", True), ("-float(len(text) > 999)", False)]
)
def test_only_a_function_that_tells_right_from_wrong_counts(run, options, value, counts):
    signature = "def eval_it(completions, reference, trainer_state):"
    Path("m.py").write_text(f"{signature}\n    return [{value} for text, wanted in zip(completions, reference)]")
    outcome = run.finetune(**options, val_metrics="m.py:eval_it", metric_for_best_model="eval_it")
    assert ("of 4 right" in outcome.out) == counts


def test_pairs_of_whole_chats_reach_a_function_as_turns(run):
    Path("m.py").write_text(RECORDING)
    question = {"role": "user", "content": "Hi"}
    sides = {side: [question, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    pairs = tiny.write_rows("pairs.jsonl", [sides | {"level": 1}])
    options = {"data_path": pairs, "valid_path": pairs, "val_set_size": None, "max_steps": 1}
    run.finetune(**options, objective="dpo", val_metrics="m.py:seen", columns="unused=level")
    assert json.loads(Path("calls.jsonl").read_text().splitlines()[-1])["prompts"] == [[question]]


def test_generate_keeps_its_answers_if_the_function_fails_on_them(run, capsys):
    Path("m.py").write_text(BY_CALL + "VALUES = [1]")
    results = generate.generate(base_model=run.model, prompts_file=["Hi"], val_metrics="m.py:quality", max_new_tokens=2)
    assert len(results) == 1 and "raised IndexError" in capsys.readouterr().err


def test_a_sweep_goes_by_a_score(run, options, monkeypatch):
    sittings = []

    def right_only_after_the_first_trial(number, case):
        sittings.extend([case] if number == 0 else [])
        return case.reference if len(sittings) == 2 else "No."

    dictate(monkeypatch, right_only_after_the_first_trial)
    options |= {"learning_rate": None, "sweep": "learning_rate=1e-6,1e-2", "metric_for_best_model": "exact_match"}
    assert "best           learning_rate=1e-06" in run.finetune(**options).out
    assert results("run/learning_rate-1e-06")["eval_loss"] > results("run/learning_rate-0.01")["eval_loss"]


def test_only_the_first_rank_calls_the_function(run, options):
    Path("m.py").write_text(RECORDING)
    options |= {"base_model": run.model, "output_dir": "run", "val_metrics": "m.py:seen"}
    finish(2, options)
    of_two_ranks = Path("calls.jsonl").read_text()
    Path("calls.jsonl").unlink()
    run.finetune_as_typed(*tiny.as_flags(options | {"output_dir": "alone"}))
    assert of_two_ranks == Path("calls.jsonl").read_text() and of_two_ranks.count("\n") == 3
