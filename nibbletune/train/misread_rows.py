"""Resuming a run whose record lists `misread_features`: rows that it tokenized wrongly, and that are read right now.

Its tokens then differ from the job's although its data is the same. Such a record has no checksum of the data's files,
so that has to be told from other signs.
"""

from pathlib import Path

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.readers import file_rows
from nibbletune.runs import migrations
from nibbletune.runs.checkpoints import Checkpoint

_DROPPING_FEATURES = {"bad_answer", "untrained_turns", "too_long", "workbook"}  # They change the number of rows.
_DATA_OPTIONS = (
    *("data_path", "dataset_config", "dataset_split", "valid_path", "data_mix_in_path"),
    *("tokenizer", "chat_template"),
)


def explain_other_tokens(checkpoint: Checkpoint, config: TrainConfig, data: Data) -> bool:
    """Whether misread rows, and no change of the data, may be why the checkpoint's tokens are not the job's."""
    record = checkpoint.record
    before = record.config.as_dict()
    now = config.as_dict()
    has_same_names = all(Path(str(before[name])).name == Path(str(now[name])).name for name in _DATA_OPTIONS)
    if not record.misread_features or not has_same_names:
        return False

    paths = [path for cache in data.caches for path in cache.source.paths]
    is_in_place = all(before[name] == now[name] for name in _DATA_OPTIONS)
    started = migrations.start_time(checkpoint.path)
    if is_in_place and all(path.stat().st_mtime <= started for path in paths):
        return True  # No file has changed, so the reading has.

    # The files were copied or touched.
    misread = _features(data, paths) & set(record.misread_features)
    if record.training_examples != len(data.train_set):
        misread &= _DROPPING_FEATURES
    return bool(misread)


def _features(data: Data, paths: list[Path]) -> set[str]:
    """All that was noted of any row or file, and whether the template does more than to put turns in order."""
    features = {feature for cache in data.caches for feature, count in cache.stats.counts.items() if count}
    renderer = data.chat.renderer()
    template = renderer.template
    is_framed = (renderer.frame.before_answer + renderer.frame.after_answer).strip() or renderer.ending.next_turn
    if is_framed or template.has_date or template.writes_reasoning:
        features.add("elaborate_template")
    if any(file_rows.suffix_of(path) in file_rows.WORKBOOKS for path in paths):
        features.add("workbook")
    if template.added_heading or (data.chat.visible_tokens and data.chat.encoder.adds_leading_space):
        features.add("added_heading_or_tokens")
    if any(cache.stats.notices for cache in data.caches):
        features.add("read_with_notices")
    return features
