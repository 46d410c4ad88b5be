"""Distillation, against the whole logits of stock transformers and PEFT."""

import re
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
import zoo
from grids import grid
from processes import finish
from rollouts import SHOWING_THE_GRADIENT, at_checkpoint, dumped, gradient_error, stopping_often
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nibbletune.base.frozen import FrozenWeights
from nibbletune.train import loop

ON_SAMPLES = {"distill_on": "samples", "max_completion_length": 6, "dump_rollouts": "rollouts.jsonl"}


@pytest.fixture
def teacher(models):
    """Wider than the student, of another family, and with a cap on its logits."""
    return tiny.save_model(Path("teacher"), "gemma2", seed=5, hidden_size=128, final_logit_softcapping=5.0)


def sequences_of(run, options):
    """The second step's, each as its ids and which of them are labels."""
    if "distill_on" not in options:
        examples, _ = run.examples(run.data, **options)
        return [(line["input_ids"], [label != -100 for label in line["labels"]]) for line in examples]
    return [
        (
            line["prompt_ids"] + line["completion_ids"],
            [False] * len(line["prompt_ids"]) + [True] * len(line["completion_ids"]),
        )
        for line in dumped(step=2)
    ]


def stock_divergence(student, teacher, sequences, is_reverse, temperature=1):
    total = 0
    vocabulary = min(model.get_output_embeddings().weight.shape[0] for model in (student, teacher))
    for ids, is_label in sequences:
        ours, theirs = (
            (model(input_ids=torch.tensor([ids])).logits[0, :-1, :vocabulary][is_label[1:]] / temperature).log_softmax(
                1
            )
            for model in (student, teacher)
        )
        first, second = (ours, theirs) if is_reverse else (theirs, ours)
        total += F.kl_div(second, first, log_target=True, reduction="sum")
    return total / sum(sum(is_label) for _, is_label in sequences)


def check_second_step(run, options, student, teacher, is_reverse):
    options |= {"objective": "distill", "max_steps": 2, "max_train_samples": 5, "batch_size": 5, "learning_rate": 3e-3}
    outcome = run.finetune(**options, **SHOWING_THE_GRADIENT)
    policy = at_checkpoint(student, 1)
    loss = stock_divergence(policy, teacher, sequences_of(run, options), is_reverse, options.get("temperature", 1))
    assert tiny.metrics()[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert gradient_error(2, policy, loss) < 1e-3
    return outcome


@pytest.mark.parametrize(
    ("options", "is_reverse"),
    [
        ({}, False),
        ({"distill_kl": "reverse", "temperature": 2, "micro_batch_size": 2}, True),
        (ON_SAMPLES | {"num_generations": 2}, True),
        (ON_SAMPLES | {"distill_kl": "forward", "temperature": 0.7}, False),
        ({"fast": False, "temperature": 2}, False),
    ],
)
def test_the_loss_and_gradient_are_those_of_the_whole_logits(run, teacher, options, is_reverse):
    base = stopping_often(run.model)
    options = options | {"base_model": base, "teacher": teacher}
    outcome = check_second_step(run, options, tiny.stock_model(base, 4), tiny.stock_model(teacher, 4), is_reverse)
    assert "runs without" not in outcome.err


@grid("family", ["qwen3_5_moe", "bloom"], rest=[*zoo.FAMILIES, *tiny.FAMILIES])
def test_every_family_can_teach(run, models, family):
    teacher = zoo.save(family, Path("base"), tiny.chat_tokenizer()) if family in zoo.FAMILIES else models(family)
    options = {
        "teacher": teacher,
        "teacher_bits": 16,
        "data_seed": 1,
    }  # In the usual rows, two experts tie for a token.
    check_second_step(run, options, tiny.stock_model(run.model, 4), zoo.stock(teacher), is_reverse=False)


def test_trained_rows_of_the_head_get_their_gradient_and_padding_rows_do_not_count(run, teacher):
    """The student never learnt to stop at the template's token."""
    size = len(tiny.chat_tokenizer())
    base = tiny.save_model(Path("base"), "llama_tied", tiny.byte_level(eos="<|endoftext|>"), vocab_size=size + 20)
    options = {"base_model": base, "teacher": teacher, "tokenizer": teacher, "bits": 16}
    outcome = check_second_step(run, options, tiny.stock_model(base), tiny.stock_model(teacher, 4), is_reverse=False)
    assert "template's tokens are trained too" in outcome.err


def test_no_tensor_has_a_row_for_each_token_and_a_column_for_each_of_the_vocabulary(run, monkeypatch):
    vocabulary = 4099
    for seed, name in enumerate(("student", "teacher")):
        tiny.save_model(Path(name), seed=seed, vocab_size=vocabulary)
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            largest.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    step = loop.Trainer._step

    def watched(*arguments):
        with Watch():
            return step(*arguments)

    monkeypatch.setattr(loop.Trainer, "_step", watched)
    options = {"base_model": "student", "teacher": "teacher", "objective": "distill", "batch_size": 40, "max_steps": 1}
    examples, _ = run.examples(run.data, **options)
    run.finetune(**options)
    labels = sum(label != -100 for example in examples for label in example["labels"])
    assert max(largest) <= labels * vocabulary / 4


@pytest.mark.parametrize(("fsdp", "options"), [(False, {}), (True, {}), (True, ON_SAMPLES)])
def test_ranks_agree(run, teacher, fsdp, options):
    """The third step leaves a rank with no row."""
    options = options | {"objective": "distill", "teacher": teacher, "base_model": run.model, "data_path": run.data}
    options |= {"max_train_samples": 7, "batch_size": 3, "max_steps": 3, "val_set_size": 3, "learning_rate": 1e-3}
    finish(2, options | tiny.FLOAT32 | {"output_dir": "run", "fsdp": fsdp, "ddp_timeout": 60})
    run.finetune(**options | tiny.FLOAT32 | {"output_dir": "alone"})
    assert tiny.distance(tiny.adapter(), tiny.adapter("alone")) < 1e-3
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, alone = ([line[key] for line in tiny.metrics(folder, key)] for folder in ("run", "alone"))
        assert ours == pytest.approx(alone, rel=1e-3)


@pytest.mark.report
@pytest.mark.parametrize("on_samples", [False, True])
def test_it_learns_resumes_with_its_own_teacher_and_exports(run, teacher, on_samples):
    options = {"objective": "distill", "teacher": teacher, "val_set_size": 4, "max_steps": 6, "save_steps": 3}
    if on_samples:
        prompts = [{"question": row["question"]} for row in tiny.sums(20)]
        options |= ON_SAMPLES | {"data_path": tiny.write_rows("prompts.jsonl", prompts)}
    run.finetune(**options)
    results = tiny.read_json("run/run.json")["results"]
    assert results["eval_loss"] < 0.9 * results["eval_loss_before"]
    run.export()
    assert "| teacher | teacher |" in Path("export/README.md").read_text()

    run.finetune(**options, resume_from_checkpoint="run/checkpoint-3", output_dir="again")
    assert tiny.distance(tiny.adapter("again"), tiny.adapter()) == 0
    tiny.save_model(teacher, "gemma2", seed=6, hidden_size=128, final_logit_softcapping=5.0)
    assert (
        "the teacher's weights"
        in run.finetune(**options | {"max_steps": 9}, resume_from_checkpoint="run", status=2).err
    )


def test_it_trains_on_a_gpu_in_half_precision(run, teacher, gpu):
    run.finetune(objective="distill", teacher=teacher, max_steps=6, max_train_samples=4)
    first, *_, last = tiny.metrics()
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": "other"}, "other has another vocabulary"),
        ({"teacher": "swapped"}, "'<|endoftext|>' is 1 in the one and is 0 in the other"),
        ({"special_tokens": "<new>"}, "'<new>' is missing in the one"),
        ({"teacher": "short"}, "Set --cutoff_len 16"),
        ({"teacher": "start"}, "It is an adapter: export it"),
        ({"teacher": None}, "needs --teacher"),
        ({"objective": None}, "--teacher needs --objective distill"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_any_weight_is_read(run, teacher, monkeypatch, options, message):
    tiny.save_model(Path("other"), tokenizer=tiny.sentencepiece(Path("pieces")))
    tiny.save_model(Path("swapped"), tokenizer=tiny.byte_level(("<|im_start|>", "<|endoftext|>", "<|im_end|>")))
    tiny.save_model(Path("short"), max_position_embeddings=16)
    tiny.stock_adapter(run.model, "start")
    monkeypatch.setattr(FrozenWeights, "stored", None)
    error = run.finetune(**{"objective": "distill", "teacher": teacher} | options, status=2).err
    assert message in error


def test_the_plan_counts_the_teacher(run):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("large")
    tiny.chat_tokenizer().save_pretrained("large")
    options = {"objective": "distill", "teacher": "large", "bf16": True}
    planned = run.finetune("--dry_run", **options, max_memory="80GiB").out
    assert 3.6 < float(re.search(r"teacher ([\d.]+) GiB", planned)[1]) < 3.9
    assert "--teacher_bits 4" in run.finetune("--dry_run", **options, teacher_bits=16, max_memory="8GiB", status=2).err
