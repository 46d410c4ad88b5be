"""The loop and the evaluation follow whatever objective they are given."""

import pytest
import tiny
import torch
from tiny import FLOAT32

from nibbletune.train import objectives


class SquaredLoss:
    """Each group's summed log-probability, squared. A group that was split over passes would give another value."""

    metrics = ("labels",)

    def denominator(self, groups):
        return len(groups)

    def loss(self, policy, batch):
        logprobs = policy.logprobs(batch).values
        sums = [logprobs[batch.group_of_label == group].sum() for group in set(batch.group_of_label)]
        return objectives.Loss(torch.stack(sums).square().sum(), {"labels": torch.tensor(len(logprobs))})

    def eval_metrics(self, mean_loss):
        return {}


def test_another_objective_is_trained_logged_and_evaluated(run, monkeypatch):
    monkeypatch.setattr(objectives, "Supervised", SquaredLoss)
    examples, model = run.examples(run.data)[0], tiny.stock_model(run.model, 4)
    run.finetune(batch_size=40, micro_batch_size=7, valid_path=run.data, val_set_size=None, **FLOAT32)
    counts = torch.tensor([sum(label != -100 for label in example["labels"][1:]) for example in examples])
    sums = torch.stack([tiny.stock_loss(model, [example]) for example in examples]) * counts
    expected = pytest.approx([sums.square().mean().item(), counts.float().mean().item()], rel=1e-4)
    first, (before, *_, after) = tiny.metrics()[0], tiny.metrics(key="eval_loss")
    assert [first["loss"], first["labels"]] == expected == [before["eval_loss"], before["eval_labels"]]
    assert after["eval_loss"] < before["eval_loss"]
