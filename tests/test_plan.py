"""The memory plan."""

import re
from pathlib import Path

import pytest
import tiny
import torch
import transformers

from nibbletune.model.scorer import Scorer
from nibbletune.train import memory


@pytest.fixture
def seven_billion():
    """Llama 2 7B's config, and no weights."""
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("large")
    tiny.chat_tokenizer().save_pretrained("large")
    return {
        "base_model": "large",
        "data_path": tiny.write_rows("long.jsonl", [{"text": f"{n} " * 600} for n in range(8)]),
        "bf16": True,
    }


def test_less_memory_means_more_recomputed_layers_and_then_a_refusal_that_helps(run, seven_billion):
    def recomputed(limit, **options):
        outcome = run.finetune("--dry_run", max_memory=limit, **seven_billion, **options)
        return int(re.search(r"(\d+) of 32 layers", outcome.out)[1]), outcome.out

    (none, roomy), (some, _), (more, _) = recomputed("80GB"), recomputed("8GiB"), recomputed("6.5GiB")
    assert 0 == none < some < more < 32
    assert "weights 3.60 GiB" in roomy  # 6.48 billion at 4.127 bits, and 262 million at 16.
    error = run.finetune("--dry_run", max_memory="5.3GiB", status=2, **seven_billion).err
    assert recomputed("5.3GiB", cutoff_len=re.search(r"--cutoff_len (\d+)", error)[1])[0] > more
    assert "--bits 4" in run.finetune("--dry_run", max_memory="8GiB", bits=16, status=2, **seven_billion).err


def test_a_containers_limit_counts():
    Path("memory.max").write_text(f"{3 << 30}\n")
    Path("memory.stat").write_text(f"file 7\nanon {(3 << 30) - 1000}\n")
    own = memory.psutil.Process().memory_info().rss
    assert memory.available(torch.device("cpu"), 1, Path()) == pytest.approx(own, rel=0.05)


def limit_tokens(monkeypatch, most, unless_checkpointed=False):
    losses = Scorer.losses

    def limited(self, batch):
        spared = unless_checkpointed and "forward" in vars(self.lazy.layers[-1])
        if self.model.training and batch.input_ids.size > most and not spared:
            torch.empty(2**50, dtype=torch.uint8, device=self.device)
        return losses(self, batch)

    monkeypatch.setattr(Scorer, "losses", limited)


@pytest.mark.parametrize(("most", "layers"), [(200, 0), (10, 2)])
def test_out_of_memory_lowers_the_plan_and_gives_the_same_result(run, monkeypatch, most, layers):
    options = {"batch_size": 16, "learning_rate": 1e-3, "bf16": False, "fp16": False}
    run.finetune(output_dir="roomy", **options)
    limit_tokens(monkeypatch, most, unless_checkpointed=True)
    assert "out of memory in step 1" in run.finetune(**options).err
    assert tiny.distance(tiny.adapter(), tiny.adapter("roomy")) < 1e-4
    plan = tiny.read_json("run/checkpoint-3/state.json")["plan"]
    assert plan["token_budget"] < 256 and plan["checkpointed_layers"] == layers


def test_out_of_memory_at_the_smallest_plan_says_what_would_help(run, monkeypatch):
    limit_tokens(monkeypatch, 10)
    assert "What would help" in run.finetune(status=1).err
