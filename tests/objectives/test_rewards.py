"""Reward functions, the rows that they are given, and what a run on rewards tells its user."""

import asyncio
import html
import json
from pathlib import Path

import chat_templates
import pytest
import tiny
import yaml
from processes import Ranks
from rollouts import dumped, grpo

import finetune
import generate
from nibbletune.cli import preflight
from nibbletune.config import flags
from nibbletune.config.options import ExportConfig, TrainConfig
from nibbletune.config.other_tools.translator import OtherTools
from nibbletune.export.job import prepare_export
from nibbletune.export.llama_cpp import programs
from nibbletune.export.rows import Rows
from nibbletune.objectives.registry import settle_objective
from nibbletune.sampling.text import Detokenizer

USER = {"role": "user", "content": "Add 2 and 3."}
SYSTEM = {"role": "system", "content": "Be brief."}


def test_a_function_is_called_as_trl_calls_it(run):
    calls = []

    def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        calls.append((prompts, completions, completion_ids, trainer_state, columns))
        log_metric("seen", len(completions))
        log_extra("first", [ids[0] for ids in completion_ids])
        return [sum(ids) % 3 for ids in completion_ids]

    tests = {"input": "a test's input, which the model must never see", "tests": [{"in": 1}], "context": "Long " * 20}
    rows = [{"prompt": [SYSTEM, USER | {"content": f"Add {n}."}], "id": n} | tests for n in range(5)]
    options = grpo(reward_funcs=[reward], batch_size=2, num_generations=2, val_set_size=1)
    results = finetune.finetune(base_model=run.model, data_path=rows, output_dir="run", **options)

    prompts, completions, ids, state, columns = [call for call in calls if len(call[0]) == 4][-1]
    rollouts = dumped(step=2)
    assert prompts == [rows[line["row"]]["prompt"] for line in rollouts]
    assert completions == [[{"role": "assistant", "content": line["completion"]}] for line in rollouts]
    assert ids == [line["completion_ids"] for line in rollouts]
    assert (state.global_step, state.max_steps) == (1, 2)
    assert columns["id"] == [line["row"] for line in rollouts] and columns["tests"] == [tests["tests"]] * 4
    for line, prompt in zip(rollouts, prompts, strict=True):
        assert (
            line["prompt_ids"]
            == tiny.chat_tokenizer().apply_chat_template(prompt, add_generation_prompt=True).input_ids
        )
        assert line["logged"] == {"first": line["completion_ids"][0]}
    assert tiny.metrics()[0]["logged/seen"] == 4
    assert {"eval_reward_before", "eval_reward", "eval_rewards/reward"} <= results.keys() and "eval_loss" not in results


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"prompt": "Add 2 and 3."}, [USER]),
        ({"prompt": "Add 2 and 3.", "input": "a hidden test", "a": 2, "b": 3, "context": "Five."}, [USER]),
        ({"text": "Add 2 and 3.", "label": 5}, [USER]),
        ({"problem": "Add 2 and 3.", "solution": "Two and three make five.", "answer": "5"}, [USER]),
        (
            {"question": "Add 2 and 3.", "answers": ["5", "five"], "notes": "What a grader reads, at length. " * 5},
            [USER],
        ),
        ({"messages": [SYSTEM, USER, {"role": "assistant", "content": "5"}]}, [SYSTEM, USER]),
        ({"prompt": [USER, {"role": "assistant", "content": "6"}, USER], "answer": None}, None),
    ],
)
def test_a_row_needs_only_its_prompt(run, row, turns):
    (example,), _ = run.examples(tiny.write_rows("rows.jsonl", [row]), **grpo())
    expected = tiny.chat_tokenizer().apply_chat_template(turns or row["prompt"], add_generation_prompt=True)
    assert example["input_ids"] == expected.input_ids


def test_a_model_that_thinks_is_prompted_as_a_server_prompts_it(run):
    tokenizer = chat_templates.tokenizer_for("qwen3")
    base = tiny.save_model(Path("thinker"), tokenizer=tokenizer)
    run.finetune(**grpo(base_model=base, max_steps=1))
    line = dumped()[0]
    turns = [{"role": "user", "content": line["prompt"]}]
    saved = tiny.transformers.AutoTokenizer.from_pretrained("run")
    for server in (tokenizer, saved):
        assert line["prompt_ids"] == server.apply_chat_template(turns, add_generation_prompt=True).input_ids


def test_a_prompt_and_its_completion_stay_within_the_cutoff(run):
    rows = [{"prompt": "so " * count} for count in (1, 8, 40)]
    data = tiny.write_rows("rows.jsonl", rows)
    outcome = run.finetune(**grpo(data_path=data, cutoff_len=24, max_completion_length=10, max_steps=1))
    assert "1 dropped as too long" in outcome.err
    assert max(len(line["prompt_ids"] + line["completion_ids"]) for line in dumped()) == 24
    assert max(len(line["completion_ids"]) for line in dumped()) == 10


@pytest.mark.parametrize(
    ("reward", "row", "right"),
    [
        ("final_number", {"question": "Sum?", "solution": "1 and 4", "answer": "5"}, "It is 5.0"),
        ("exact_match", {"messages": [USER, {"role": "assistant", "content": "five"}]}, " five"),
        ("valid_json", {"prompt": "JSON?"}, "[1]"),
        ("equal_json", {"prompt": "JSON?", "answer": {"a": 1}}, '{ "a" : 1.0 }'),
        ("rouge", {"prompt": "Say it.", "answer": "the quick fox"}, "the quick fox"),
        ("tool_calls", tiny.tool_row() | {"messages": tiny.tool_row()["messages"][:2]}, None),
    ],
)
def test_a_built_in_metric_is_a_reward(run, monkeypatch, reward, row, right):
    def answer(detokenizer, prompt, ids):
        return "no" if ids[0] % 2 else right or detokenizer.reference(parsed_call)

    parsed_call = tiny.tool_row()["messages"][1] | {"content": ""}
    monkeypatch.setattr(Detokenizer, "answer", answer)
    data = tiny.write_rows("rows.jsonl", [row])
    run.finetune(**grpo(data_path=data, reward_funcs=reward, num_generations=12, max_steps=1))
    assert {(line["completion"] == "no", line["reward"]) for line in dumped()} == {(True, 0), (False, 1)}


def test_an_async_function_keeps_its_loop_and_gets_columns_that_only_some_rows_have(run):
    loops, truths = set(), set()

    async def judge(completion_ids, truth):
        loops.add(asyncio.get_running_loop())
        truths.update(truth)
        return [sum(ids) for ids in completion_ids]

    rows = [{"prompt": "One?"}, {"prompt": "Two?", "truth": 2}, {"prompt": "Three?"}]
    options = grpo(reward_funcs=judge, batch_size=1, max_steps=3)
    finetune.finetune(base_model=run.model, data_path=rows, output_dir="run", **options)
    assert len(loops) == 1 and truths == {None, 2}


def test_a_prompt_that_opens_the_reasoning_itself_gets_only_what_follows(run):
    seen = []

    def judge(completions, completion_ids):
        seen[:] = completions
        return [sum(ids) for ids in completion_ids]

    rows = [{"prompt": "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\n<think>"}]
    finetune.finetune(base_model=run.model, data_path=rows, output_dir="run", **grpo(reward_funcs=judge, max_steps=1))
    decode = tiny.chat_tokenizer().decode
    assert decode(dumped()[0]["prompt_ids"]) == rows[0]["prompt"]
    assert seen == [decode(line["completion_ids"]).removesuffix("<|im_end|>") for line in dumped()]


def test_a_run_does_not_resume_on_other_answers(run):
    options = grpo(data_path=tiny.write_rows("rows.jsonl", tiny.sums(9)))
    run.finetune(**options)
    tiny.write_rows("rows.jsonl", [row | {"answer": "0"} for row in tiny.sums(9)])
    assert (
        "differs from it in the tokenized data" in run.finetune(**options, resume_from_checkpoint="run", status=2).err
    )


def test_a_last_evaluation_that_fails_leaves_no_reward(run):
    Path("last.py").write_text(
        "def judge(completion_ids, trainer_state):\n"
        "    return [sum(ids) / (trainer_state.global_step - 2) for ids in completion_ids]"
    )
    run.finetune(**grpo(reward_funcs="last.py:judge", val_set_size=3))
    results = tiny.read_json("run/run.json")["results"]
    assert results["eval_reward"] is None and results["eval_reward_before"] < 0


def test_runs_that_weigh_their_rewards_otherwise_are_compared_by_a_function(run):
    for weight in (1, 10):
        run.finetune(**grpo(reward_weights=weight, val_set_size=3, output_dir=f"times{weight}"))
    outcome = run.finetune_as_typed("--compare", "times1", "times10", "--reward_funcs=rewards.py:spread")
    assert "by held-out rewards/spread" in outcome.out


FAULTS = {
    "1 / 0": "raised ZeroDivisionError in",
    "float('nan')": "returned nan for",
    "'high'": "returned 'high' for",
}


def faulty(value):
    """A function that gives this for one row of the third step."""
    Path("faulty.py").write_text(
        "def judge(completion_ids, question, trainer_state):\n"
        "    late = trainer_state.global_step == 2\n"
        f"    return [{value} if late and 'bad' in text else sum(ids) for ids, text in zip(completion_ids, question)]"
    )
    rows = [{"question": f"A {word} row?"} for word in ("good", "bad", "fine")]
    return grpo(reward_funcs="faulty.py:judge", data_path=tiny.write_rows("rows.jsonl", rows), max_steps=4)


@pytest.mark.parametrize("value", FAULTS)
def test_a_late_fault_saves_the_run_and_names_the_function_and_the_row(run, value):
    error = run.finetune(**faulty(value), status=2).err
    assert f"--reward_funcs faulty.py:judge {FAULTS[value]}" in error
    assert "rows.jsonl, line 2" in error and "Step 2 is saved" in error
    assert "Resuming from run/checkpoint-2" in run.finetune(**faulty("1.0")).err


def test_a_late_fault_ends_every_rank(run):
    options = faulty("1 / 0") | {"base_model": run.model, "output_dir": "run", "ddp_timeout": 60}
    with Ranks(2, options) as ranks:
        assert "faulty.py:judge raised ZeroDivisionError" in ranks.end(2, 2)
    assert Path("run/checkpoint-2").is_dir()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_funcs": None}, "needs --reward_funcs"),
        ({"objective": None}, "--reward_funcs needs --objective grpo"),
        ({"reward_funcs": "length"}, "--reward_funcs cannot be 'length'"),
        ({"reward_funcs": "rewards.py:absent"}, "cannot import --reward_funcs"),
        ({"reward_funcs": "wrong.py:short"}, "returned 1 value for 8 completions"),
        ({"reward_funcs": "wrong.py:asks"}, "takes `solution`, which is no column"),
        ({"reward_funcs": "equal_json"}, "finds no reference"),
        ({"reward_funcs": "final_number", "data_path": "table.jsonl"}, "the column 'table' would not be trained"),
        ({"reward_funcs": "wrong.py:in_groups", "val_set_size": 3}, "If the function needs groups"),
        (
            {"objective": "sft", "sweep": "objective=sft,grpo", "val_set_size": 3, "dump_rollouts": None},
            "ranked by loss",
        ),
        ({"reward_weights": "1,2"}, "2 weights for 1 function"),
        ({"num_generations": 1}, "must be 2 or more"),
        ({"train_on_inputs": True}, "--train_on_inputs conflicts"),
        ({"score_rows": "scores.jsonl"}, "no held-out loss"),
        ({"metric_for_best_model": "loss"}, "Choose from reward, rewards/spread"),
        ({"loss_type": "cispo"}, "Choose from dapo, grpo, dr_grpo"),
        ({"dump_rollouts": "rewards.py"}, "would overwrite"),
        ({"data_path": "open.jsonl"}, "its prompt ends in an answer"),
        ({"data_path": "empty.jsonl"}, "line 1: its prompt is empty"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_exists(run, options, message):
    Path("wrong.py").write_text(
        "def short(completions):\n    return [1]\n"
        "def asks(completions, solution):\n    pass\n"
        "def in_groups(completions):\n    return [0, 1, 2, 3] * (len(completions) // 4)"
    )
    tiny.write_rows(
        "table.jsonl", [{"question": "Who won?", "table": "Ann has 3 points, Bo has 5. " * 3, "answer": "5"}]
    )
    tiny.write_rows("open.jsonl", [{"prompt": [USER, {"role": "assistant", "content": "It is"}], "target": "5"}])
    tiny.write_rows("empty.jsonl", [{"prompt": " ", "answer": "5"}])
    assert message in run.finetune(**grpo(**options), status=2).err
    assert not Path("run").exists()


@pytest.mark.report
def test_it_learns_and_the_terminal_and_the_report_say_so(run):
    Path("low.py").write_text(
        "def low(completion_ids):\n    return [sum(token < 120 for token in ids) / len(ids) for ids in completion_ids]"
    )
    options = grpo(reward_funcs="low.py:low,rewards.py:constant", num_generations=8, max_steps=12, val_set_size=6)
    outcome = run.finetune(**options | {"learning_rate": 1e-2})
    results = tiny.read_json("run/run.json")["results"]
    assert results["eval_rewards/low"] > results["eval_rewards/low_before"] + 0.3

    for shown in ("held-out reward", "(low ", "constant 0.1)", "length", "cut", "tied", "entropy", "  best", "  worst"):
        assert shown in outcome.err
    assert "sampled tokens/s" in outcome.out and "loss" not in outcome.out
    page = html.unescape(Path("run/report.html").read_text())
    for shown in ("Held-out reward rose", "Reward: low", "Share of groups tied", "best and worst completions"):
        assert shown in page

    assert (
        "code is run only if the command names it"
        in run.finetune_as_typed("--resume_from_checkpoint=run", status=2).err
    )
    functions = f"--reward_funcs={options['reward_funcs']}"
    evaluation = run.finetune_as_typed("--do_train=False", "--lora_weights=run", functions)
    assert f"held-out reward  {results['eval_reward']:.4f}" in evaluation.out


@pytest.mark.report
def test_a_sweep_ranks_by_held_out_reward(run):
    options = grpo(
        val_set_size=6, max_steps=4, dump_rollouts=None, learning_rate=None, sweep={"learning_rate": [1e-9, 3e-2]}
    )
    results = finetune.finetune(base_model=run.model, data_path=run.data, output_dir="sweep", **options)
    first, second = (trial["eval_reward"] for trial in results["trials"])
    assert first > second
    assert "ranked by held-out reward" in Path("sweep/report.html").read_text()


def test_the_runs_own_prompts_serve_for_an_importance_matrix(run):
    data = tiny.write_rows("rows.jsonl", [{"prompt": row["question"], "test": "hidden"} for row in tiny.sums(80)])
    run.finetune(**grpo(data_path=data, max_steps=1))
    job = prepare_export(ExportConfig.of(lora_weights="run"))
    text = programs.imatrix_text(str(data), Rows(job))
    assert text.count("<|im_start|>assistant\n") == 80 and "hidden" not in text


def settled(*words):
    return settle_objective(preflight.check_training(flags.parse(TrainConfig, words, "", OtherTools()))).as_dict()


def test_trls_command_line():
    line = """grpo --use_peft --reward_funcs think_format_reward final_number --reward_weights 1.0 1.0
      --per_device_train_batch_size 4 --gradient_accumulation_steps 6 --num_generations 4 --max_completion_length 64
      --loss_type dr_grpo --scale_rewards False --use_vllm --vllm_mode colocate --log_completions --beta 0.0"""
    expected = {
        "objective": "grpo",
        "reward_funcs": ("trl.rewards.think_format_reward", "final_number"),
        "reward_weights": (1, 1),
        "batch_size": 6,
        "max_completion_length": 64,
        "target_max_len": None,
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "learning_rate": 1e-6,
    }
    assert expected.items() <= settled(*line.split()).items()
    assert settled("grpo", "--use_peft", "--reward_funcs=valid_json")["batch_size"] == 1
    repeated = ["--objective=grpo", "--reward_funcs=bleu,rouge", "--reward_weights=2", "--reward_weights=2"]
    assert settled(*repeated)["reward_weights"] == (2, 2)  # As the report spells them.
    assert settled("dpo", "--use_peft", "--max_completion_length=9")["target_max_len"] == 9


def test_axolotls_file(run):
    block = {"beta": 0.001, "max_completion_length": 5, "use_vllm": True, "num_generations": 4}
    block |= {"reward_funcs": ["rewards.spread", "rewards.constant"], "reward_weights": [1.0, 1.0]}
    job = {"base_model": str(run.model), "rl": "grpo", "trl": block, "vllm": {"port": 8000}, "adapter": "qlora"}
    job |= {"datasets": [{"path": str(run.data)}], "micro_batch_size": 2, "gradient_accumulation_steps": 4}
    Path("job.yaml").write_text(yaml.safe_dump(job | {"max_steps": 1, "output_dir": "run"}))
    grpo()
    outcome = run.finetune_as_typed("--config=job.yaml", "--dump_rollouts=rollouts.jsonl")
    assert "--batch_size is 2" in outcome.err and len(dumped()) == 8
    assert json.loads(Path("run/run.json").read_text())["options"]["beta"] == 0.001
    error = run.finetune_as_typed("--config=job.yaml", "--num_generations=3", status=2).err
    assert "no multiple of the 3 completions" in error


@pytest.mark.parametrize("columns", [None, "prompt=prompt"])
def test_generation_asks_a_rewarded_run_what_training_asked(run, columns):
    rows = [{"prompt": f"Add {n}.", "history": [["Hi", "Hello"]], "input": "a hidden test"} for n in range(4)]
    options = grpo(max_steps=1, val_set_size=0, columns=columns)
    finetune.finetune(base_model=run.model, data_path=rows, output_dir="run", **options)

    prompt = tiny.chat_tokenizer().decode(dumped()[0]["prompt_ids"])
    assert "Hello" in prompt
    assert "hidden" not in prompt
    answers = generate.generate(lora_weights="run", prompts_file=rows, max_new_tokens=2)
    assert [answer["prompt"] for answer in answers] == [row["prompt"] for row in rows]
