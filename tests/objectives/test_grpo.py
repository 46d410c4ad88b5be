"""GRPO's loss and gradient on the run's own rollouts, against TRL's on stock PEFT; ranks, resuming and memory."""

import copy
import re
import signal
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import trl
import zoo
from gptq_checkpoints import write_gptq
from grids import grid
from processes import Ranks, finish
from rollouts import SHOWING_THE_GRADIENT, at_checkpoint, dumped, gradient_error, grpo, stopping_often
from torch.nn.utils.rnn import pad_sequence

from nibbletune.engine.optimizer import Optimizer
from nibbletune.engine.policy import Policy
from nibbletune.memory import planner
from nibbletune.train import loop

TRLS_SETTINGS = (
    *("loss_type", "beta", "temperature", "importance_sampling_level", "epsilon", "epsilon_high"),
    *("max_completion_length", "num_generations"),
)


def advantages_of(rollouts, options):
    values = [torch.nan if line["reward"] is None else line["reward"] for line in rollouts]
    rewards = torch.tensor(values, dtype=torch.float64).view(-1, options["num_generations"])
    advantages = rewards - rewards.nanmean(1, keepdim=True)
    scale = options.get("scale_rewards", "group")
    for row, group in enumerate(rewards) if scale != "none" else ():
        among = group if scale == "group" else rewards.flatten()
        advantages[row] /= among[~among.isnan()].numpy().std(ddof=1) + 1e-4 if (~among.isnan()).sum() > 1 else 1
    return advantages.nan_to_num(0).flatten().float()


def trls_loss(rollouts, options, policy, old, reference):
    """Returns its logged metrics too."""
    settings = {name: options[name] for name in TRLS_SETTINGS if name in options}
    config = trl.GRPOConfig(
        "trl",
        per_device_train_batch_size=len(rollouts),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to="none",
        **settings,
    )
    tokenizer = copy.deepcopy(tiny.chat_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    data = datasets.Dataset.from_list([{"prompt": "Hi"}])
    trainer = trl.GRPOTrainer(policy, lambda **unused: None, config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    policy.eval()

    inputs = {"advantages": advantages_of(rollouts, options)}
    for part, side in (("prompt", "left"), ("completion", "right")):
        ids = [torch.tensor(line[f"{part}_ids"]) for line in rollouts]
        inputs[f"{part}_ids"] = pad_sequence(ids, batch_first=True, padding_side=side)
        inputs[f"{part}_mask"] = pad_sequence(list(map(torch.ones_like, ids)), batch_first=True, padding_side=side)
    if options.get("mask_truncated_completions"):
        inputs["completion_mask"] *= torch.tensor([[line["finished"]] for line in rollouts])
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    for name, model in (("old", old), ("ref", reference)):
        with torch.no_grad():
            values = [logprobs(model, line, options.get("temperature", 1)) for line in rollouts]
        inputs[f"{name}_per_token_logps"] = pad_sequence(values, batch_first=True)
    return trainer._compute_loss(policy, inputs), trainer._metrics["eval"]


def distributions(model, line, temperature=1):
    prompt, completion = line["prompt_ids"], line["completion_ids"]
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return torch.distributions.Categorical(logits=logits / temperature)


def logprobs(model, line, temperature=1):
    return distributions(model, line, temperature).log_prob(torch.tensor(line["completion_ids"]))


FORMS = {
    "default": {"bits": 4, "reward_funcs": "rewards.py:tied_for_some", "batch_size": 5},
    "kl": {"beta": 0.5, "reward_funcs": "rewards.py:tied_for_some", "temperature": 0.7, "loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "reward_funcs": "rewards.py:some,rewards.py:spread"}
    | {"reward_weights": "2,-0.5", "mask_truncated_completions": True},
    "clipped": {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.1, "scale_rewards": "batch"},
    "gspo": {"num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1},
    "masked": {"mask_truncated_completions": True, "reward_funcs": "rewards.py:some", "batch_size": 8},
    "slow": {"fast": False, "temperature": 1.5, "beta": 0.2, "num_iterations": 2},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_trls_loss_and_gradient(run, form):
    base = stopping_often(run.model)
    options = grpo(**{"base_model": base, "bits": 16} | FORMS[form])
    run.finetune(**options, **SHOWING_THE_GRADIENT)

    def stock():
        return tiny.stock_model(base, options["bits"])

    is_repeat = "num_iterations" in options
    rollouts = dumped(step=1 if is_repeat else 2)
    assert {line["finished"] for line in rollouts} == {True, False}
    policy = at_checkpoint(stock(), 1)
    sampled_from = stock() if is_repeat else at_checkpoint(stock(), 1)
    loss, logged = trls_loss(rollouts, options, policy, sampled_from, stock())

    line = tiny.metrics()[1]
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-6)
    assert gradient_error(2, policy, loss) < 1e-3
    assert line["sampler_gap"] < 1e-4
    assert ("kl" in line) == ("beta" in options)
    if "beta" in options:
        assert line["kl"] == pytest.approx(logged["kl"][0], rel=1e-3)
    if is_repeat:
        assert 0 < line["clipped_share"] < 1


def test_a_steps_figures_are_those_of_its_rollouts(run):
    base = stopping_often(run.model)
    functions = "rewards.py:tied_for_some,rewards.py:some"
    options = grpo(base_model=base, bits=16, batch_size=8, reward_funcs=functions, reward_weights="1,0", temperature=2)
    run.finetune(**options, **tiny.FLOAT32)
    rollouts, line = dumped(step=1), tiny.metrics()[0]

    def mean(values):
        return pytest.approx(torch.tensor([float(value) for value in values if value is not None]).mean().item())

    rows = [tiny.sums(40)[rollout["row"]] for rollout in rollouts]
    assert [rollout["prompt"] for rollout in rollouts] == [row["question"] for row in rows]
    assert line["reward"] == mean(rollout["reward"] for rollout in rollouts)
    assert line["rewards/some"] == mean(rollout["rewards"]["some"] for rollout in rollouts)
    assert line["completion_length"] == mean(len(rollout["completion_ids"]) for rollout in rollouts)
    assert line["cut_share"] == mean(not rollout["finished"] for rollout in rollouts)
    assert 0 < line["tied_share"] == mean(len(row["question"]) % 2 for row in rows)
    entropies = torch.cat([distributions(tiny.stock_model(base), rollout, 2).entropy() for rollout in rollouts])
    assert line["entropy"] == pytest.approx(entropies.mean().item(), rel=1e-4)
    speed = tiny.read_json("run/run.json")["results"]["sampled_tokens_per_second"]
    assert speed == pytest.approx(tiny.metrics()[1]["sampled_tokens_per_second"])


def test_a_tied_group_gets_no_pass_and_a_prompt_is_computed_once(run, monkeypatch):
    passes = []
    logprobs = Policy.logprobs

    def noting(policy, batch, *arguments):
        if torch.is_grad_enabled():
            passes.append(batch)
        return logprobs(policy, batch, *arguments)

    monkeypatch.setattr(Policy, "logprobs", noting)
    run.finetune(**grpo(reward_funcs="rewards.py:tied_for_some", batch_size=8, max_steps=1))
    untied = [line for line in dumped() if not len(line["prompt"]) % 2]
    assert 0 < len(untied) < len(dumped())
    (batch,) = passes
    prompts = {tuple(line["prompt_ids"]) for line in untied}
    assert len(batch.groups) == len(prompts)
    assert batch.input_ids.size <= sum(map(len, prompts)) + sum(len(line["completion_ids"]) for line in untied)


def test_a_sample_depends_on_the_seed_the_step_the_row_and_its_number_alone(run):
    def first_step(**options):
        run.finetune(**grpo(max_steps=1, overwrite_output_dir=True, **options))
        by_row = {}
        for line in dumped():
            by_row.setdefault(line["row"], []).append(line["completion_ids"])
        return by_row

    few, many = first_step(data_seed=0), first_step(data_seed=0, batch_size=7, num_generations=6)
    assert all(completions == many[row][:4] for row, completions in few.items())
    assert all(len(set(map(tuple, completions))) == 4 for completions in few.values())
    other = first_step(data_seed=0, seed=1)
    assert other.keys() == few.keys() and other != few


@pytest.mark.parametrize("fsdp", [False, True])
def test_ranks_agree(run, fsdp):
    """Some steps leave a rank with no group."""
    options = grpo(reward_funcs="rewards.py:tied_for_some", max_steps=6, num_iterations=2, beta=0.1 * fsdp)
    options |= {"base_model": run.model, "data_path": run.data, "val_set_size": 3, "learning_rate": 1e-3}
    finish(2, options | tiny.FLOAT32 | {"output_dir": "run", "fsdp": fsdp, "ddp_timeout": 60})
    run.finetune(**options | tiny.FLOAT32 | {"output_dir": "alone", "dump_rollouts": "alone.jsonl"})
    assert dumped() == dumped(path="alone.jsonl")
    assert tiny.distance(tiny.adapter(), tiny.adapter("alone")) < 1e-3
    for key in ("reward", "grad_norm", "eval_reward"):
        ours, alone = ([line[key] for line in tiny.metrics(folder, key)] for folder in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-3)


def die_in_step_four(rank):
    update = Optimizer.update

    def dying(optimizer, *arguments):
        if len(tiny.metrics()) == 3:
            signal.raise_signal(signal.SIGKILL)
        update(optimizer, *arguments)

    Optimizer.update = dying


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_killed_run_resumes_bit_for_bit(run, iterations):
    """With two iterations, it is killed between the two steps of a batch."""
    options = grpo(base_model=run.model, data_path=run.data, max_steps=6, num_iterations=iterations, beta=0.1)
    options |= {"reward_funcs": "rewards.py:spread,rewards.py:some"}
    options |= {"val_set_size": 0, "save_steps": 1, "output_dir": "run", "dump_rollouts": "run/rollouts.jsonl"}
    with Ranks(1, options, die_in_step_four) as job:
        job.end(-signal.SIGKILL)
    with Path("run/rollouts.jsonl").open("a") as file:
        file.write('{"step": 4, "ro')
    assert "Resuming from run/checkpoint-3" in finish(1, options)
    finish(1, options | {"output_dir": "whole", "dump_rollouts": "whole.jsonl"})
    assert Path("run/adapter_model.safetensors").read_bytes() == Path("whole/adapter_model.safetensors").read_bytes()
    assert dumped(path="run/rollouts.jsonl") == dumped(path="whole.jsonl")


def test_a_step_that_runs_out_of_memory_is_repeated_on_the_same_samples(run, monkeypatch):
    options = grpo(num_generations=8, max_completion_length=12, **tiny.FLOAT32)
    run.finetune(**options | {"output_dir": "whole"})
    logprobs = Policy.logprobs

    def short_of_memory(policy, batch, *arguments):
        if torch.is_grad_enabled() and batch.input_ids.size > 100:
            raise torch.OutOfMemoryError
        return logprobs(policy, batch, *arguments)

    monkeypatch.setattr(Policy, "logprobs", short_of_memory)
    assert "out of memory in step 1" in run.finetune(**options).err
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) < 1e-3


@pytest.mark.selfcheck
@grid("family", ["qwen3_5_moe", "bloom"], rest=[*zoo.FAMILIES, *tiny.FAMILIES])
def test_every_family_has_the_gradient_of_its_own_class(run, models, family):
    sizes = zoo.INDEXER_WITHOUT_TIES if family == "qwen4_moe" else {}
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer(), **sizes) if family in zoo.FAMILIES else models(family)
    options = grpo(base_model=base, bits=16, temperature=0.8)
    run.finetune(**options, **SHOWING_THE_GRADIENT)
    policy = at_checkpoint(zoo.stock(base), 1)
    rollouts = dumped(step=2)
    terms = zip(rollouts, advantages_of(rollouts, options), strict=True)
    total = sum(-advantage * logprobs(policy, line, 0.8).sum() for line, advantage in terms)
    assert gradient_error(2, policy, total / sum(len(line["completion_ids"]) for line in rollouts)) < 1e-3
    assert tiny.metrics()[1]["sampler_gap"] < 1e-3


WEIGHTS = {
    "int8": {"bits": 8},
    "fp4": {"quant_type": "fp4"},
    "qalora": {"qalora": True},
    "dora": {"use_dora": True},
    "tokens": {"special_tokens": "<new>"},
    "gptq": {},
}


@grid("kind", ["gptq"], rest=WEIGHTS)
def test_every_weight_format_samples_what_it_trains_and_exports(run, kind):
    base = run.model
    if kind == "gptq":
        write_gptq(base)
        base = "gptq"
    run.finetune(**grpo(base_model=base, max_steps=3, beta=0.1, **WEIGHTS[kind], **tiny.FLOAT32))
    assert all(line["sampler_gap"] < 1e-3 and line["grad_norm"] > 0 for line in tiny.metrics())
    run.export(dtype="float32")
    assert tiny.read_json("export/export.json")["kl"] < 1e-6


def test_it_trains_on_a_gpu_in_half_precision(run, gpu):
    run.finetune(**grpo(num_iterations=2, beta=0.1, max_steps=4))
    assert all(line["sampler_gap"] < 0.1 and line["grad_norm"] > 0 for line in tiny.metrics())


def test_the_plan_counts_keys_and_values_at_full_length(run):
    """Llama 2 7B has half a MiB of them for each token."""
    tiny.transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("large")
    tiny.chat_tokenizer().save_pretrained("large")
    options = grpo(base_model="large", bf16=True, batch_size=2, num_generations=8, max_completion_length=2048)

    def planned(limit, status=0):
        outcome = run.finetune("--dry_run", **options, max_memory=limit, gradient_checkpointing=True, status=status)
        count, size = re.search(r"(\d+) completions? at once, with ([\d.]+) GiB", outcome.out).groups()
        return int(count), float(size), float(re.search(r"about ([\d.]+) GiB", outcome.out)[1]), outcome.err

    count, size, total, _ = planned("80GiB")
    assert count == 16 and 16 < size < 16.1 and total > size + 3.6
    count, size, total, _ = planned("12.3GiB")
    assert count == 7 and 7 < size < 7.1 and 11 < total <= 12.3
    assert "--max_completion_length" in planned("5.5GiB", status=2)[-1]


def test_short_completions_fill_no_larger_micro_batch_than_the_plan_has_counted(run, monkeypatch):
    sizes = []
    logprobs = Policy.logprobs

    def noting(policy, batch, *arguments):
        sizes.append(batch.input_ids.size)
        return logprobs(policy, batch, *arguments)

    monkeypatch.setattr(Policy, "logprobs", noting)
    monkeypatch.setitem(planner._FULL_SPEED_TOKENS, "cpu", 420)
    outcome = run.finetune(**grpo(base_model=stopping_often(run.model), batch_size=8, max_completion_length=10))
    assert max(sizes) <= int(re.search(r"up to (\d+) tokens a micro-batch", outcome.err)[1])


def test_tied_steps_change_nothing_and_are_no_fault(run, monkeypatch):
    Path("later.py").write_text(
        "def later(completion_ids, trainer_state):\n"
        "    return [sum(ids) * (trainer_state.global_step == 1) for ids in completion_ids]"
    )
    outcome = run.finetune(**grpo(reward_funcs="later.py:later", max_steps=14, save_steps=2))
    assert "step 1 teaches nothing, as every group is tied: every completion has a reward of 0" in outcome.err
    assert "100% of the groups were tied" in outcome.err and "kipped" not in outcome.err
    assert tiny.distance(tiny.adapter(), tiny.adapter("run/checkpoint-2")) == 0

    monkeypatch.setattr(loop, "_MOST_IDLE_EXAMPLES", 6)
    options = grpo(reward_funcs="rewards.py:constant", max_steps=9, output_dir="tied", beta=0.1, general_kl_weight=1)
    error = run.finetune(**options, status=1).err
    assert "nothing was learnt in 2 steps" in error and "raise --max_completion_length" in error
    assert not Path("tied/adapter_model.safetensors").exists()
