"""Data as a run would read and tokenize it for ChatML, with no model and no run."""

import json
from pathlib import Path

import pytest
import tiny

from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.loading import load_data
from nibbletune.io.errors import UsageError
from nibbletune.objectives.registry import objective_class
from nibbletune.runs.record import Conventions, PromptFormat


def data_in(path, **options):
    defaults = {"data_path": path, "val_set_size": 0, "cutoff_len": 4096}
    config = flags.parse(TrainConfig, tiny.as_flags(defaults | options), "")
    row_kind = objective_class(config.objective.objective).row_kind
    return load_data(config, ChatFormat(tiny.chat_tokenizer(), PromptFormat()), row_kind, Conventions())


def examples_in(path, **options):
    """As --dump_examples writes them."""
    data = data_in(path, **options)
    data.train_set.dump(dump := Path("dump.jsonl"), data.chat)
    return [json.loads(line) for line in dump.read_text().splitlines()]


def fault_in(path, **options):
    with pytest.raises(UsageError) as refused:
        data_in(path, **options)
    return str(refused.value)
