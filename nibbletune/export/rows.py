"""The rows that an export quantizes with and is measured on. A run folder holds none, so its data is read again."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nibbletune.config.options import DataOptions, TrainConfig
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import Group, RowKind, TokenSequence
from nibbletune.data.loading import load_data
from nibbletune.data.packing import common_prefix
from nibbletune.export.job import ExportJob
from nibbletune.io.errors import UsageError
from nibbletune.kernels.fast_path import Optimization
from nibbletune.objectives.registry import objective_class
from nibbletune.train.data_setup import load_chat_format

_LONGEST_ROW = 2048  # Tokens, beyond those that all rows begin with. The rest of a row is left out.
_ROWS_SURVEYED = 64


@dataclass(frozen=True)
class Missing:
    """Why the run's own rows are not at hand."""

    reason: str


class Rows:
    """Each set is read when it is first asked for."""

    def __init__(self, job: ExportJob) -> None:
        self.job = job
        self.run = job.adapter.record
        passed = self.run.fast_path if self.run else ()  # The run's self-check has tried these on this model.
        self.optimizations = {each for each in (Optimization.PACKING, Optimization.PREFIXES) if each in passed}

    @cached_property
    def config(self) -> TrainConfig:
        """The run's options. The adapter's own tokenizer has the template and the tokens that they name."""
        config = self.run.config if self.run else TrainConfig.of(cutoff_len=self.job.source.context_length)
        metrics = self.job.options.val_metrics or config.evaluation.val_metrics
        hub = vars(self.job.adapter.hub)
        return config.updated(tokenizer=None, chat_template=None, do_train=True, val_metrics=metrics, **hub)

    @cached_property
    def own(self) -> Data | Missing:
        """The run's data, if it is still what was trained. Otherwise its held-out rows might not be."""
        if not self.run:
            return Missing("the adapter does not say what it was trained on")
        try:
            data = self._load(self.config, self._kind)
        except UsageError as error:
            return Missing(f"the run's data cannot be read from here ({str(error).partition('. ')[0].rstrip('.')})")
        if data.fingerprint() != self.run.data_fingerprint:
            return Missing(f"{self.config.data.data_path or 'the example'} no longer gives the rows that were trained")
        return data

    def named(self, location: str) -> Dataset:
        """The rows of a flag. They have the run's prompt format, and its columns if they have such."""
        config = self.config
        if location == config.data.data_path and isinstance(self.own, Data):
            return self.own.train_set
        unmixed = vars(DataOptions(data_path=location, columns=config.data.columns))
        config = config.updated(**unmixed, valid_path=None, do_eval=False, do_train=False)
        config = config.updated(given=frozenset({"data_path"}), implied=frozenset({"columns"}))
        return self._load(config, self._kind if self._kind.is_prompt else RowKind.ANSWER).train_set

    def sample(self, dataset: Dataset, tokens: int) -> list[Group]:
        """Random rows, with about so many tokens to compute. One that has no label gets its own tokens as labels."""
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        first, *others = (dataset[index].sequences[0].ids for index in order[:_ROWS_SURVEYED])
        shared = min((common_prefix(first, other) for other in others), default=0)
        computed_once = shared if Optimization.PREFIXES in self.optimizations else 0
        groups = []
        for index in order:
            group = dataset[index]
            ids, trained, _ = group.last_of(group.sides[0])
            ids = ids[: shared + _LONGEST_ROW]
            trained = trained[: len(ids)]
            if not trained[1:].any():
                trained = np.arange(len(ids)) >= min(shared, len(ids) - 1)
            groups.append(Group(TokenSequence(ids, trained), index=index))
            tokens -= max(1, len(ids) - computed_once)
            if tokens <= 0:
                break
        return groups

    @property
    def _kind(self) -> RowKind:
        return objective_class(self.config.objective.objective).row_kind_for(self.config)

    def _load(self, config: TrainConfig, kind: RowKind) -> Data:
        adapter = self.job.adapter
        conventions = adapter.conventions
        chat = load_chat_format(config, self.job.source, adapter, adapter.prompt_format.day, conventions)
        return load_data(config, chat, kind, conventions)
