"""The rows that an export quantizes with and is measured on. A run folder holds none, so its data is read again."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nibbletune.config.options import DataOptions, TrainConfig
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import Group, RowKind, TokenSequence
from nibbletune.data.loading import load_data
from nibbletune.data.packing import common_prefix
from nibbletune.data.readers import sources
from nibbletune.export.job import ExportJob
from nibbletune.io.errors import UsageError
from nibbletune.kernels.fast_path import Optimization
from nibbletune.objectives.registry import objective_class
from nibbletune.train.data_setup import load_chat_format

_LONGEST_ROW = 2048  # Tokens, beyond those that all rows begin with. A longer row keeps its end, with its answer.
_SHARED_KEYS_PER_TOKEN = 64  # So many take about the memory of one token that is computed.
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
        hub = self.job.adapter.hub
        if not hub.cache_dir and config.hub.cache_dir and Path(config.hub.cache_dir).expanduser().is_dir():
            hub = replace(hub, cache_dir=config.hub.cache_dir)
        return config.updated(tokenizer=None, chat_template=None, do_train=True, val_metrics=metrics, **vars(hub))

    @cached_property
    def as_trained(self) -> Data | Missing:
        """The run's data, if it is still what it was. Otherwise its held-out rows might have been trained."""
        data = self._as_it_is_now
        if isinstance(data, Data) and self.run and data.fingerprint() != self.run.data_fingerprint:
            return Missing("the run's data no longer gives the rows that were trained and held out")
        return data

    @cached_property
    def training_set(self) -> Dataset | Missing:
        """It still serves if it has changed since, or if the held-out rows' file is gone."""
        data = self._as_it_is_now
        if isinstance(data, Missing) and self.config.evaluation.valid_path:
            data = self._own(self.config.updated(valid_path=None, do_eval=False))
        return data if isinstance(data, Missing) else data.train_set

    def named(self, location: str) -> Dataset:
        """The rows of a flag. They have the run's prompt format, and its columns if they have such."""
        config = self.config
        is_own = config.data.data_path and Path(config.data.data_path).resolve() == Path(location).resolve()
        if is_own and isinstance(self.training_set, Dataset):
            return self.training_set
        splits = sources.find_splits(location, config.hub)
        alone = DataOptions(
            data_path=location,
            dataset_split="train" if "train" in splits else next(iter(splits)),
            columns=config.data.columns,
            skip_bad_rows=config.data.skip_bad_rows,
        )
        config = config.updated(**vars(alone), valid_path=None, do_eval=False, do_train=False)
        config = config.updated(given=frozenset({"data_path"}), implied=frozenset({"columns"}))
        return self._load(config, self._kind if self._kind.is_prompt else RowKind.ANSWER).train_set

    def sample(self, dataset: Dataset, tokens: int) -> list[Group]:
        """Random rows, with about so many tokens to compute. Rows that are only prompts get those as their labels."""
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        first, *others = (dataset[index].sequences[0].ids for index in order[:_ROWS_SURVEYED])
        shared = min((common_prefix(first, other) for other in others), default=0)
        # What they share is computed once, but attention gathers its keys and values anew for every few rows.
        saved = shared - shared // _SHARED_KEYS_PER_TOKEN if Optimization.PREFIXES in self.optimizations else 0
        groups = []
        for index in order:
            group = dataset[index]
            ids, trained, _ = group.last_of(group.sides[0])
            places = np.arange(len(ids))
            if dataset.holds_prompts:
                trained = places >= min(shared, len(ids) - 1)
            is_kept = (places < shared) | (places >= len(ids) - _LONGEST_ROW)
            groups.append(Group(TokenSequence(ids[is_kept], trained[is_kept]), index=index))
            tokens -= max(1, is_kept.sum() - saved)
            if tokens <= 0:
                break
        return groups

    @cached_property
    def _as_it_is_now(self) -> Data | Missing:
        return self._own(self.config)

    def _own(self, config: TrainConfig) -> Data | Missing:
        """A run's record may be anyone's, so nothing that it names is downloaded."""
        if not self.run:
            return Missing("the adapter does not say what it was trained on")
        try:
            return self._load(config.updated(local_files_only=True, fetch_images=False), self._kind)
        except UsageError as error:
            return Missing(f"the run's data cannot be read from here ({str(error).partition('. ')[0].rstrip('.')})")

    @property
    def _kind(self) -> RowKind:
        return objective_class(self.config.objective.objective).row_kind_for(self.config)

    def _load(self, config: TrainConfig, kind: RowKind) -> Data:
        adapter = self.job.adapter
        conventions = adapter.conventions
        chat = load_chat_format(config, self.job.source, adapter, adapter.prompt_format.day, conventions)
        data = load_data(config, chat, kind, conventions)
        if self.job.chat.gallery:
            self.job.chat.gallery.include(data.pictures)
        return data
