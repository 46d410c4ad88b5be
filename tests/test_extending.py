"""A new objective or weight format is one file, and its name in the options."""

import importlib
import json
import sys
import typing
from pathlib import Path

import pytest
import tiny
import torch
from peft import PeftModel
from policies import first_gradient

from nibbletune.config.options import TrainConfig
from nibbletune.model import adapters

SIGNS = """
from dataclasses import dataclass

import torch

from nibbletune.formats.codec import Codec


@dataclass(frozen=True)
class Signs(Codec):
    description = "a sign for each weight"
    bytes_per_weight = 1

    def encode(self, weight):
        return {"signs": weight.sign().to(torch.int8), "size": weight.abs().mean(1, keepdim=True)}

    def decode(self, encoded, shape, dtype, fuse=None):
        return (encoded["signs"] * encoded["size"]).to(dtype)


CODEC = Signs
"""

REINFORCE = """
import json

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.devices.copies import on_device_of
from nibbletune.objectives.objective import Objective, BatchLoss, Step
from nibbletune.sampling.requests import Request, SamplingSettings


class Reinforce(Objective):
    def step(self, number, steps, engine):
        rows = steps[number]
        requests = [Request(row.prompt().tolist(), max_new_tokens=4, seed=1000 * number + row.index) for row in rows]
        completions = engine.sample(requests, SamplingSettings(stop_ids=[0], temperature=1.0), "Sampling")
        groups = []
        for row, request, completion in zip(rows, requests, completions):
            reward = completion.ids[0] % 3 - 0.5
            groups.append(Group(TokenSequence.answering(request.ids, completion.ids, reward=reward), index=row.index))
            with open("rollouts.jsonl", "a") as file:
                print(json.dumps([request.ids, completion.ids, reward]), file=file)
        return Step(groups, self.counts(groups))

    def count(self, groups):
        return sum(group.label_count for group in groups)

    def batch_loss(self, policy, batch):
        logprobs = policy.logprobs(batch).values
        return BatchLoss(-logprobs * on_device_of(logprobs, batch.per_label("reward")), batch.group_indices(), {})


OBJECTIVE = Reinforce
"""


def add_file(patch, package, option, name, source):
    Path(package).mkdir(exist_ok=True)
    Path(package, f"{name}.py").write_text(source)
    module = importlib.import_module(f"nibbletune.{package}")
    patch.setattr(module, "__path__", [*module.__path__, str(Path(package).absolute())])
    patch.delitem(sys.modules, f"nibbletune.{package}.{name}", raising=False)
    field = TrainConfig.declared()[option]
    patch.setattr(field, "type", typing.Literal[*typing.get_args(field.type), name])


def test_a_new_weight_format_trains_exports_and_answers(run, monkeypatch):
    add_file(monkeypatch, "formats", "quant_type", "signs", SIGNS)
    assert "a sign for each weight" in run.finetune(quant_type="signs", **tiny.FLOAT32).err
    run.export(dtype="float32")

    base = tiny.stock_model(run.model)
    for name, layer in base.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = layer.weight.sign() * layer.weight.abs().mean(1, keepdim=True)
    assert tiny.kl(PeftModel.from_pretrained(base, "run"), tiny.stock_model("export")) < 1e-8
    asked = {"prompt": "What is it?", "max_new_tokens": 4}
    assert run.generate(lora_weights="run", **asked).out == run.generate(base_model="export", **asked).out


def test_a_new_objective_can_train_on_its_own_samples(run, monkeypatch):
    add_file(monkeypatch, "objectives", "objective", "reinforce", REINFORCE)
    tiny.stock_adapter(run.model, "start")
    options = {"objective": "reinforce", "lora_weights": "start", "bits": 16, "val_set_size": 0, "max_grad_norm": 0}
    run.finetune(**options, **tiny.FLOAT32, max_steps=1, batch_size=6)

    reference = tiny.stock_model(run.model, 16, "start")
    rollouts = list(map(json.loads, Path("rollouts.jsonl").read_text().splitlines()))
    assert len({reward for _, _, reward in rollouts}) > 1
    loss = 0
    for prompt, completion, reward in rollouts:
        logits = reference(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        loss += reward * torch.nn.functional.cross_entropy(logits, torch.tensor(completion), reduction="sum")
    loss /= sum(len(completion) for _, completion, _ in rollouts)
    loss.backward()
    expected = {key: parameter.grad for key, parameter in adapters.parameters(reference.base_model.model).items()}
    assert tiny.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert tiny.distance(first_gradient(), expected) < 1e-4


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("losses=-logprobs.values", "losses=-logprobs.values.mean()", "not their mean or sum"),
        ('{"token_accuracy":', '{"accuracy":', r"declares the metrics \['token_accuracy'\], and gives \['accuracy'\]"),
    ],
)
def test_a_slip_in_a_new_objective_is_named(run, monkeypatch, right, wrong, message):
    source = (tiny.ROOT / "nibbletune/objectives/sft.py").read_text().replace(right, wrong)
    add_file(monkeypatch, "objectives", "objective", "slipped", source)
    with pytest.raises(AssertionError, match=message):
        run.finetune(objective="slipped")
