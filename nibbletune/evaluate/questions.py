"""The held-out answers that --val_metrics asks the model for. They are chosen before any weight is read."""

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import CHOSEN, TokenSequence
from nibbletune.evaluate.answers import Prompt
from nibbletune.evaluate.tool_calls import CallReader
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.sampling.text import Detokenizer

_UNLIMITED = 2**31


class Questions:
    """The prompts for the metrics on text, and those for the metric on tool calls."""

    def __init__(
        self, eval_set: Dataset, metrics: tuple[str, ...], detokenizer: Detokenizer, cutoff_len: int | None
    ) -> None:
        self.metrics = metrics
        self.detokenizer = detokenizer
        self.longest_answer = cutoff_len or _UNLIMITED
        rows = eval_set.with_side(CHOSEN)
        has_text_metric = any(metric != "tool_calls" for metric in metrics)
        self.for_text = self._whole_last_answers(eval_set, rows) if has_text_metric else []
        self.call_reader = CallReader(detokenizer.last_answer) if "tool_calls" in metrics else None
        self.for_calls = self._calls(eval_set, rows, self.call_reader) if self.call_reader else []

    def reference(self, prompt: Prompt) -> str:
        return self.detokenizer.whole_answer(prompt.ids, prompt.reference)

    def _whole_last_answers(self, eval_set: Dataset, rows: np.ndarray) -> list[Prompt]:
        """A prompt for each row's last answer, unless that has been cut: no whole answer could match it."""
        sequences = [eval_set.last_chosen(index) for index in rows]
        whole = [sequence for sequence in sequences if not self._is_cut(sequence)]
        if not whole:
            raise UsageError(
                "every held-out answer is cut, so --val_metrics has none to compare with. Raise --cutoff_len."
            )
        cut = len(sequences) - len(whole)
        if cut:
            console.notice(
                f"--val_metrics leaves out {console.counted(cut, 'held-out answer')} that a length limit has cut."
            )
        return [Prompt.of(sequence) for sequence in whole]

    def _is_cut(self, sequence: TokenSequence) -> bool:
        """Whether its last answer lacks a stop token. A text that is trained whole has no such answer."""
        return sequence.ids[-1] not in self.detokenizer.stop_ids and sequence.last_answer_start() > 0

    def _calls(self, eval_set: Dataset, rows: np.ndarray, reader: CallReader) -> list[Prompt]:
        """A prompt for each answer that calls a tool, wherever it stands in its conversation."""
        sequences = (sequence for index in rows for sequence in eval_set.chosen(index))
        prompts = []
        unreadable = 0
        for sequence in sequences:
            for prompt in Prompt.for_each_answer(sequence):
                calls = reader.read(self.reference(prompt))
                if calls is None:
                    unreadable += 1
                elif calls:
                    prompts.append(prompt)
        if unreadable:
            console.notice(f"tool_calls leaves out {console.counted(unreadable, 'call')} for a cut or an unusual name.")
        if not prompts:
            raise UsageError(
                "--val_metrics tool_calls needs a held-out row with a whole call. Raise --val_set_size or --cutoff_len."
            )
        return prompts
