"""Runs that sample, their dumps, and the gradient that their last step computed."""

import json
from pathlib import Path

import tiny
from peft import PeftModel
from safetensors.torch import load_file

from nibbletune.model import adapters

REWARDS = """
def spread(completion_ids, **unused):
    return [sum(ids) % 7 / 3 for ids in completion_ids]

def some(completion_ids, answer, **unused):
    "It applies to some completions, and to none of some rows."
    return [None if ids[0] % 3 == 0 or "1" in text else ids[0] % 2 for ids, text in zip(completion_ids, answer)]

def tied_for_some(completion_ids, question):
    return [0.1 if len(text) % 2 else sum(ids) % 5 for ids, text in zip(completion_ids, question)]

def constant(completions):
    return [0.1] * len(completions)
"""
# With no momentum and no clipping, AdamW's first moment is the step's gradient.
SHOWING_THE_GRADIENT = {"save_steps": 1, "max_grad_norm": 0, "adam_beta1": 0, **tiny.FLOAT32}


def grpo(**options):
    Path("rewards.py").write_text(REWARDS)
    sizes = {"batch_size": 3, "num_generations": 4, "max_completion_length": 6, "max_steps": 2, "learning_rate": 3e-3}
    return (
        {"objective": "grpo", "reward_funcs": "rewards.py:spread", "dump_rollouts": "rollouts.jsonl"} | sizes | options
    )


def stopping_often(base, folder="stopping"):
    """A copy of the model for which one token in five ends a completion."""
    model = tiny.stock_model(base)
    model.generation_config.eos_token_id = list(range(2, len(tiny.chat_tokenizer()), 5))
    model.save_pretrained(folder)
    tiny.chat_tokenizer().save_pretrained(folder)
    return folder


def dumped(step=None, path="rollouts.jsonl"):
    lines = map(json.loads, Path(path).read_text().splitlines())
    return [line for line in lines if step in (None, line["step"])]


def at_checkpoint(model, step):
    return PeftModel.from_pretrained(model, f"run/checkpoint-{step}", is_trainable=True).eval()


def gradient_error(step, policy, loss):
    """How far the run's gradient in this step is from that of `loss`."""
    loss.backward()
    moments = load_file(f"run/checkpoint-{step}/optimizer.safetensors")
    ours = {key.split("/")[0]: value for key, value in moments.items() if key.endswith("/exp_avg")}
    return tiny.distance(ours, {key: own.grad for key, own in adapters.parameters(policy.base_model.model).items()})
