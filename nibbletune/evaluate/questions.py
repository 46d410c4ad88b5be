"""The held-out answers that --val_metrics asks the model for. They are chosen before any weight is read."""

import itertools

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.data.groups import CHOSEN
from nibbletune.evaluate.answers import Prompt
from nibbletune.evaluate.tool_calls import CallReader
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.sampling.text import Detokenizer


class Questions:
    """The prompts for the metrics on text, and those for the metric on tool calls."""

    def __init__(
        self, eval_set: Dataset, metrics: tuple[str, ...], detokenizer: Detokenizer, cutoff_len: int | None
    ) -> None:
        self.metrics = metrics
        self.detokenizer = detokenizer
        self.longest_answer = cutoff_len or 2**31
        rows = eval_set.with_side(CHOSEN)
        self.for_text = self._whole_last_answers(eval_set, rows) if set(metrics) - {"tool_calls"} else []
        self.call_reader = CallReader(detokenizer.last_answer) if "tool_calls" in metrics else None
        self.for_calls = self._calls(eval_set, rows, self.call_reader) if self.call_reader else []

    def reference(self, prompt: Prompt) -> str:
        return self.detokenizer.whole_answer(prompt.ids, prompt.reference)

    def _whole_last_answers(self, eval_set: Dataset, rows: np.ndarray) -> list[Prompt]:
        """No whole answer could match one that has been cut, which then lacks its stop token."""
        sequences = [eval_set.last_chosen(index) for index in rows]
        whole = [own for own in sequences if own.ids[-1] in self.detokenizer.stop_ids or not own.last_answer_start()]
        if not whole:
            raise UsageError(
                "every held-out answer is cut, so --val_metrics has none to compare with. Raise --cutoff_len."
            )
        if cut := len(sequences) - len(whole):
            console.notice(
                f"--val_metrics leaves out {console.counted(cut, 'held-out answer')} that a length limit has cut."
            )
        return list(map(Prompt.of, whole))

    def _calls(self, eval_set: Dataset, rows: np.ndarray, reader: CallReader) -> list[Prompt]:
        """Wherever they stand in a conversation."""
        prompts = [prompt for index in rows for own in eval_set.chosen(index) for prompt in Prompt.each_of(own)]
        found = [reader.read(self.reference(prompt)) for prompt in prompts]
        if unread := found.count(None):
            console.notice(f"tool_calls leaves out {console.counted(unread, 'call')} for a cut or an unusual name.")
        if not (calls := list(itertools.compress(prompts, found))):
            raise UsageError(
                "--val_metrics tool_calls needs a held-out row with a whole call. Raise --val_set_size or --cutoff_len."
            )
        return calls
