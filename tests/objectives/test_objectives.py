"""Preference objectives in the real loop, against TRL's trainers and the papers' formulas."""

import copy
from pathlib import Path

import datasets
import processes
import pytest
import tiny
import torch
import torch.nn.functional as F
import trl
import zoo
from grids import grid
from peft import PeftModel
from safetensors.torch import load_file
from tiny import FLOAT32
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from nibbletune.data.dataset import Data
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.model import adapter_files, adapters

ROWS = 6
OBJECTIVES = ("dpo", "orpo", "simpo", "kto")


class SecondStep:
    """Our second step on all the rows. By then the policy has left its reference."""

    def __init__(self, run, rows, load=None, **options):
        options = FLOAT32 | {"bits": 16, "learning_rate": 3e-3, "batch_size": len(rows)} | options
        examples, _ = run.examples(data := tiny.write_rows("rows.jsonl", rows), **options)
        run.finetune(data_path=data, max_steps=2, save_steps=1, max_grad_norm=0, adam_beta1=0, **options)
        self.line, self.sides = tiny.metrics()[1], [example["side"] for example in examples]
        self.answers = [[label for label in example["labels"] if label != -100] for example in examples]
        self.prompts = [own["input_ids"][: -len(answer)] for own, answer in zip(examples, self.answers, strict=True)]
        load = load or (lambda: tiny.stock_model(options.get("base_model", run.model), options["bits"]))
        self.policy = PeftModel.from_pretrained(load(), "run/checkpoint-1", is_trainable=True).eval()
        self.reference = load()
        if "lora_weights" in options:
            self.reference = PeftModel.from_pretrained(self.reference, "start").merge_and_unload()

    def logprobs(self, model):
        """Each answer's sum."""
        sums = []
        for prompt, answer in zip(self.prompts, self.answers, strict=True):
            logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            sums.append(-F.cross_entropy(logits, torch.tensor(answer), reduction="sum"))
        return torch.stack(sums)

    def per_token(self):
        return (self.logprobs(self.policy) / torch.tensor([len(answer) for answer in self.answers])).view(-1, 2)

    def trainer(self, kind, config, rows, **settings):
        arguments = config("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings)
        reference = {"ref_model": self.reference} if kind in (trl.DPOTrainer, trl.KTOTrainer) else {}
        data, tokenizer = datasets.Dataset.from_list(rows), copy.deepcopy(tiny.chat_tokenizer())
        tokenizer.pad_token = tokenizer.eos_token
        return kind(self.policy, args=arguments, train_dataset=data, processing_class=tokenizer, **reference)

    def as_cpo_takes_it(self, trainer):
        rows = [{"prompt_input_ids": prompt} for prompt in self.prompts[::2]]
        for index, (side, prompt, answer) in enumerate(zip(self.sides, self.prompts, self.answers, strict=True)):
            ids = prompt + answer
            rows[index // 2] |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids)}
            rows[index // 2][f"{side}_labels"] = [-100] * len(prompt) + answer
        return trainer.data_collator(rows)

    def check(self, loss):
        loss.backward()
        moments = load_file("run/checkpoint-2/optimizer.safetensors")  # With no momentum, the first is the gradient.
        ours = {key.split("/")[0]: value for key, value in moments.items() if key.endswith("/exp_avg")}
        theirs = {key: own.grad for key, own in adapters.parameters(self.policy.base_model.model).items()}
        assert self.line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert tiny.distance(ours, theirs) < 1e-3


@pytest.mark.parametrize("options", [{"bits": 4}, {"lora_weights": "start"}, {"fast": False, "micro_batch_size": 2}])
def test_dpo_is_trls(run, options):
    tiny.stock_adapter(run.model, "start")
    step = SecondStep(run, tiny.pairs(ROWS), objective="dpo", beta=0.05, **options)
    trainer = step.trainer(trl.DPOTrainer, trl.DPOConfig, tiny.pairs(2), beta=0.05)
    pairs = zip(step.prompts[::2], step.answers[::2], step.answers[1::2], strict=True)
    batch = trainer.data_collator([{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in pairs])
    step.check(trainer.compute_loss(step.policy, batch))
    (logged,) = (metrics for metrics in trainer._metrics.values() if metrics)
    assert step.line["reward_margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)
    assert step.line["reward_accuracy"] == pytest.approx(logged["rewards/accuracies"][0])
    assert [step.line["chosen_logprob"], step.line["rejected_logprob"]] == pytest.approx(
        step.per_token().mean(0).tolist(), rel=1e-4
    )


def test_simpo_is_trls(run):
    step = SecondStep(run, tiny.pairs(ROWS), objective="simpo", simpo_gamma=0.8, label_smoothing=0.1)
    settings = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.8, "label_smoothing": 0.1}
    trainer = step.trainer(CPOTrainer, CPOConfig, tiny.pairs(2), **settings)
    step.check(trainer.compute_loss(step.policy, step.as_cpo_takes_it(trainer)))


def test_orpo_is_trls_odds_ratio_and_the_papers_supervised_term(run):
    step = SecondStep(run, tiny.pairs(ROWS), objective="orpo", beta=2)
    trainer = step.trainer(ORPOTrainer, ORPOConfig, tiny.pairs(2), beta=2)
    chosen, rejected, *_ = trainer.concatenated_forward(step.policy, step.as_cpo_takes_it(trainer))
    step.check(-chosen.mean() - trainer.odds_ratio_loss(chosen, rejected)[0].mean())


@pytest.mark.parametrize("rows", [tiny.labelled(ROWS), tiny.pairs(ROWS)], ids=["labels", "pairs"])
def test_kto_is_trls_on_the_same_mismatched_answers(run, rows, monkeypatch):
    partners, unrelated_to = {}, Data.unrelated_to
    monkeypatch.setattr(Data, "unrelated_to", lambda data, own: partners.setdefault(own.index, unrelated_to(data, own)))
    weights = {"desirable_weight": 3.0, "undesirable_weight": 0.5}
    step = SecondStep(run, rows, objective="kto", micro_batch_size=2, **weights)
    trainer = step.trainer(trl.KTOTrainer, trl.KTOConfig, tiny.labelled(2), **weights)
    mismatched = [ids[trained].tolist() for index in range(ROWS) for ids, trained, _ in partners[index].sequences]
    assert all(other.index != index for index, other in partners.items())
    answers = zip(step.prompts, step.answers, mismatched, step.sides, strict=True)
    batch = [
        {"prompt_ids": p, "completion_ids": a, "KL_completion_ids": b, "label": s == "chosen"} for p, a, b, s in answers
    ]
    step.check(trainer.compute_loss(step.policy, trainer.data_collator(batch)))
    (logged,) = (metrics for metrics in trainer._metrics.values() if metrics)
    assert logged["kl"][0] > 0.1, "the baseline plays no part"


def check_smoothed_dpo_with_a_supervised_term(run, load=None, **options):
    options |= {"objective": "dpo", "label_smoothing": 0.2, "sft_weight": 0.3}
    step = SecondStep(run, tiny.pairs(4), load, system_prompt="Please add these numbers.", **options)
    ratios = (step.logprobs(step.policy) - step.logprobs(step.reference).detach()).view(-1, 2)
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
    step.check(F.binary_cross_entropy_with_logits(margins, torch.full((4,), 0.8)) - 0.3 * step.per_token()[:, 0].mean())


@pytest.mark.parametrize("options", [{"lora_bias": "all"}, {"use_dora": True, "gradient_checkpointing": True}])
def test_the_reference_is_the_model_as_it_began_whatever_else_is_trained(run, models, options):
    check_smoothed_dpo_with_a_supervised_term(run, base_model=models("qwen2"), **options)


def test_the_bases_own_dropout_is_off(run):
    base = tiny.save_model("base", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    check_smoothed_dpo_with_a_supervised_term(run, base_model=base)


@grid("family", ["nemotron_h"], rest=["qwen3_5_moe"])
def test_mixtures_and_hybrids(run, family):
    base = zoo.save(family, Path("base"), tiny.chat_tokenizer())
    check_smoothed_dpo_with_a_supervised_term(
        run, lambda: zoo.stock(base, 4), base_model=base, bits=4, learning_rate=1e-4
    )


def test_a_prompt_is_computed_once_and_the_reference_once_and_without_dropout(run, monkeypatch):
    data, passes, logprobs = tiny.write_rows("rows.jsonl", tiny.pairs(ROWS)), [], Policy.pair_logprobs

    def counted(self, batch):
        passes.append((torch.is_grad_enabled(), batch.input_ids.size))
        assert adapters.lora_layers(self.module)[0].training == torch.is_grad_enabled()
        return logprobs(self, batch)

    monkeypatch.setattr(Policy, "pair_logprobs", counted)
    options = {"objective": "dpo", "batch_size": 1, "lora_dropout": 0.5}
    run.finetune(data_path=data, max_steps=3 * ROWS, **options)
    examples, _ = run.examples(data, **options)
    prompts = sum(example["labels"].count(-100) for example in examples)
    once = sum(len(example["input_ids"]) for example in examples) - prompts // 2
    assert [sum(size for trains, size in passes if trains == kind) for kind in (False, True)] == [once, 3 * once]


def options_for(objective, run):
    tiny.stock_adapter(run.model, "start")
    rows = tiny.labelled(16) + tiny.pairs(4) if objective == "kto" else tiny.pairs(20)
    options = {"base_model": run.model, "data_path": tiny.write_rows("rows.jsonl", rows), "lora_weights": "start"}
    return options | FLOAT32 | {"objective": objective, "val_set_size": 4, "batch_size": 5, "learning_rate": 1e-3}


@grid("objective", ["kto"], rest=OBJECTIVES)
def test_one_three_and_two_sharded_ranks_agree(run, objective):
    options = options_for(objective, run) | {"max_steps": 5}  # The fourth step has one row.
    run.finetune(**options)
    for ranks, more in ((3, {}), (2, {"fsdp": True, "micro_batch_size": 1})):
        processes.finish(ranks, options | more | {"output_dir": ranks})
        assert tiny.distance(tiny.adapter(str(ranks)), tiny.adapter()) < 1e-4
        for key in ("loss", "reward_margin", "eval_loss", "eval_chosen_logprob"):
            ours, alone = ([line[key] for line in tiny.metrics(folder, key)] for folder in (str(ranks), "run"))
            assert ours == pytest.approx(alone, abs=1e-3)


@grid("objective", ["dpo"], rest=OBJECTIVES)
def test_a_killed_run_resumes_bit_for_bit(run, objective):
    options = options_for(objective, run) | {"max_steps": 24, "save_steps": 3, "lora_dropout": 0.1}
    processes.finish(1, options | {"output_dir": "whole"})
    with processes.Ranks(1, options | {"output_dir": "run"}) as job:
        job.reach(7)
    assert "Resuming" in processes.finish(1, options | {"output_dir": "run"})
    assert tiny.distance(tiny.adapter(), tiny.adapter("whole")) == 0
    assert tiny.metrics(key="eval_loss") == tiny.metrics("whole", "eval_loss")


@grid("objective", ["kto"], rest=["dpo"])
def test_a_resume_in_the_first_epoch_scores_new_rows_with_the_same_reference(run, objective):
    options = options_for(objective, run) | {"max_steps": 4, "save_steps": 2}
    run.finetune(**options)
    run.finetune(resume_from_checkpoint="run/checkpoint-2", output_dir="resumed", **options)
    assert tiny.distance(tiny.adapter("resumed"), tiny.adapter()) == 0


def test_only_dropout_leaves_training_mode_and_a_supervised_runs_is_not_inherited(run):
    """Some repositories' own code gives its experts no gradient outside that mode."""
    data, modes = tiny.write_rows("rows.jsonl", tiny.pairs(ROWS)), set()
    run.finetune(data_path=data, lora_dropout=0.3, output_dir="start")

    def note(module, *_):
        if type(module).__name__ == "LlamaMLP":
            modes.add(module.training)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run.finetune(data_path=data, objective="dpo", lora_weights="start", output_dir=None, **FLOAT32)
    assert True in modes and tiny.metrics("runs/llama.rows.dpo.0")[0]["reward_margin"] == pytest.approx(0, abs=1e-5)


def test_a_save_in_the_middle_of_a_reference_pass_holds_the_policy(run, monkeypatch):
    """The watchdog may save at any moment."""
    options, score = options_for("dpo", run) | {"val_set_size": 0, "save_steps": 1}, Engine.pair_logprobs

    def saving(self, groups):
        if Path("run/checkpoint-2").exists():
            adapter_files.save(self.policy.model, Path())
        return score(self, groups)

    monkeypatch.setattr(Engine, "pair_logprobs", saving)
    run.finetune(**options)
    assert tiny.distance(tiny.adapter("."), tiny.adapter("run/checkpoint-2")) == 0


@pytest.mark.report
@grid("objective", ["dpo", "kto"], rest=OBJECTIVES)
def test_it_learns_reports_and_exports(run, objective):
    options = options_for(objective, run) | {"max_steps": 12, "val_metrics": "exact_match"}
    outcome = run.finetune(**options)
    results = tiny.read_json("run/run.json")["results"]
    assert (
        results["eval_reward_accuracy"] > 0.7 and results["eval_reward_margin"] > results["eval_reward_margin_before"]
    )
    assert results["examples_per_second"] > 0 and "  margin " in outcome.err and "reward accuracy" in outcome.out
    page = Path("run/report.html").read_text()
    samples, _, worst = page.partition("Held-out rows with the highest loss")
    assert "Reward margin" in samples and "It is" in samples and "No, " not in samples
    assert worst.count("No, ") == worst.count("(to be avoided) No, ") and ("No, " in worst) == (objective == "kto")
    run.export(dtype="float32")
    assert tiny.kl(PeftModel.from_pretrained(tiny.rounded_to_nf4(run.model), "run"), tiny.stock_model("export")) < 1e-8


def test_evaluation_alone_compares_an_adapter_with_the_base(run):
    options = options_for("dpo", run) | {"lora_weights": None}
    run.finetune(**options)
    outcome = run.finetune(**options | {"lora_weights": "run", "do_train": False, "output_dir": "scored"})
    trained, scored = (tiny.read_json(f"{folder}/run.json")["results"] for folder in ("run", "scored"))
    assert scored["eval_reward_margin"] == pytest.approx(trained["eval_reward_margin"], rel=1e-3)
    assert "the reference is the base" in outcome.err


def prone_to_collapse(run, held_out):
    """Options for DPO after supervised training, on pairs whose answers are nearly the same."""
    rows = [row | {"rejected": row["chosen"] + " So."} for row in tiny.pairs(20)]
    options = {"data_path": tiny.write_rows("rows.jsonl", rows), "val_set_size": held_out, "max_steps": 20}
    run.finetune(output_dir="start", **options)
    return options | {"objective": "dpo", "lora_weights": "start"}


def test_a_sweep_does_not_recommend_a_collapsed_trial_for_its_low_loss(run):
    options = prone_to_collapse(run, held_out=4) | {"beta": 0.01, "learning_rate": None}
    outcome = run.finetune("--sweep", "learning_rate=1e-2,1e-5", **options)
    collapsed, sound = (tiny.metrics(f"run/learning_rate-{rate}", "eval_loss")[-1] for rate in (1e-2, 1e-5))
    assert collapsed["eval_loss"] < sound["eval_loss"]
    assert outcome.out.endswith("--lora_weights run/learning_rate-1e-05\n")
    assert "collapsed in learning_rate=0.01." in outcome.err


@grid("held_out", [4], rest=[0])
def test_a_collapse_of_the_chosen_answers_is_reported(run, held_out):
    options = prone_to_collapse(run, held_out)
    assert "likelihood collapsed" in run.finetune(beta=0.01, **options).err
    assert "collapsed" not in run.finetune(output_dir="held", sft_weight=1, learning_rate=1e-3, **options).err
