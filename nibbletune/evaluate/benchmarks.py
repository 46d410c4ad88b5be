"""The slow measures, which a run takes only before and after training. They are set up before any weight is read."""

from typing import NamedTuple

from nibbletune.base.source import ModelSource
from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.evaluate.mmlu import MMLU
from nibbletune.evaluate.questions import Questions
from nibbletune.sampling.text import Detokenizer, stop_ids


class Benchmarks(NamedTuple):
    """What --val_metrics and --do_mmlu_eval ask the model."""

    questions: Questions
    mmlu: MMLU | None

    @classmethod
    def of(cls, config: TrainConfig, data: Data, source: ModelSource) -> "Benchmarks":
        options = config.evaluation
        detokenizer = Detokenizer(data.chat, stop_ids(data.chat, source))
        questions = Questions(data.eval_set, options.val_metrics, detokenizer, config.prompts.cutoff_len)
        mmlu = MMLU(options, config.hub, data.chat.tokenizer, source.context_length) if options.do_mmlu_eval else None
        return cls(questions, mmlu)
