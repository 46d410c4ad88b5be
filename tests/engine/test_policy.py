"""What an objective gets from the policy, against stock PEFT."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from policies import policy_for, random_sequences

from nibbletune.data.groups import Group


def stock_logprobs(model, sequence):
    ids = torch.tensor(sequence.ids).long()
    return model(input_ids=ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[sequence.trained[1:], 0]


@pytest.mark.parametrize("fast", [True, False])
def test_each_label_is_traced_to_its_group_and_sequence(models, fast):
    policy, sequences = policy_for(models()), random_sequences(6, prefix=12)
    policy.fast_path.use(policy.fast_path.enabled if fast else ())
    groups, reference = (
        [Group(*sequences[:3]), Group(sequences[3]), Group(*sequences[4:])],
        tiny.stock_model(models(), 4, "start"),
    )
    found = {}
    for batch in policy.batches(groups, 100):
        logprobs = policy.logprobs(batch).values
        for group in set(batch.group_of_label):
            for place in range(len(groups[group].sequences)):
                found[group, place] = logprobs[(batch.group_of_label == group) & (batch.sequence_of_label == place)]
    assert len(found) == 6
    for (group, place), logprobs in found.items():
        torch.testing.assert_close(
            logprobs, stock_logprobs(reference, groups[group].sequences[place]), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"trainable_token_indices": list(range(3, 300))}])
def test_with_the_adapter_off_the_fast_path_gives_the_base(models, settings):
    policy, (sequence,) = policy_for(models("llama_tied"), **settings), random_sequences(1)
    (batch,) = policy.batches([Group(sequence)], 4096)
    for adapter in (None, "start"):
        expected = stock_logprobs(tiny.stock_model(models("llama_tied"), 4, adapter), sequence)
        with nullcontext() if adapter else policy.adapter_off():
            logprobs = policy.logprobs(batch).values
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=1e-4)
        assert logprobs.requires_grad == bool(adapter)
