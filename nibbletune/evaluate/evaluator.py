"""Held-out loss, scores of answers and MMLU, on any number of ranks and in constant memory."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from nibbletune import bars, console
from nibbletune.data.dataset import Data
from nibbletune.data.groups import CHOSEN
from nibbletune.data.packing import Batch
from nibbletune.data.steps import share_out
from nibbletune.errors import Failure
from nibbletune.evaluate.answers import SAMPLE_TOKENS, Answerer, Prompt
from nibbletune.evaluate.metrics import score_answers
from nibbletune.evaluate.mmlu import MMLU
from nibbletune.evaluate.questions import Questions
from nibbletune.evaluate.row_scores import RowScore, worst_first
from nibbletune.train.objectives import Objective, Scores
from nibbletune.train.scorer import Scorer

_GROUPS_AT_ONCE = 256
_SAMPLES, _WORST_SHOWN, _SHOWN_CHARACTERS = 3, 5, 400


class Evaluator:
    def __init__(
        self,
        scorer: Scorer,
        objective: Objective,
        data: Data,
        mmlu: MMLU | None,
        questions: Questions,
        cutoff_len: int | None,
    ) -> None:
        self.scorer, self.policy, self.world = scorer, scorer.policy, scorer.world
        self.objective, self.eval_set, self.mmlu = objective, data.eval_set, mmlu
        self.questions, self.cutoff_len = questions, cutoff_len
        self.answerer = Answerer(self.policy, data.chat, scorer.sharding, self.world)
        self._answered = self.eval_set.with_side(CHOSEN)
        self._row_scores, self._scored_step = list[RowScore](), -1

    def evaluate(self) -> dict[str, Any]:
        return self._held_out_loss() | ({} if self.scorer.state.step else self.benchmarks())

    def benchmarks(self) -> dict[str, Any]:
        """The slow measures, which are taken before and after training only."""
        return self._answer_scores() | self._mmlu()

    def row_scores(self, step: int) -> list[RowScore]:
        """`step` is the one whose adapter the policy holds. Its evaluation has usually just been made."""
        if step != self._scored_step:
            self._held_out_loss()
        return self._row_scores

    def worst_rows(self, scores: list[RowScore]) -> list[dict[str, str]]:
        """For the report."""
        return [self._shown(score) for score in scores[:_WORST_SHOWN]]

    def _shown(self, score: RowScore) -> dict[str, str]:
        origin, chosen = self.eval_set.origin(score.group), self.eval_set.chosen(score.group)
        sequences = chosen or self.eval_set[score.group].sequences  # A row that is labelled as bad has no chosen side.
        answer = _shortened(self.questions.reference(Prompt.of(sequences[-1])))
        return {
            "Loss": f"{score.loss:.3f}",
            "Place": origin.place,
            "Question": origin.question,
            "Its answer": answer if chosen else f"(to be avoided) {answer}",
        }

    def samples(self, heading: str) -> dict[str, list[str]]:
        """A few prompts and answers for the report. They are not worth gathering every layer for every token."""
        if not (count := len(self._answered)):
            return {}
        if not self.scorer.sharding.can_hold_model:
            console.notice(
                "the report has no sample answers: no rank can hold the whole model, which each token needs."
            )
            return {}
        indices = self._answered[np.unique(np.linspace(0, count - 1, _SAMPLES).astype(int))]
        prompts = [Prompt.of(self.eval_set.last_chosen(index)) for index in indices]
        answers = self.answerer.answers(prompts, SAMPLE_TOKENS, self.scorer.token_budget)
        if missing := answers.count(None):
            console.notice(f"there was no memory to answer {console.counted(missing, 'prompt')} for the report.")
        return {
            "Question": [self._question(index, prompt) for index, prompt in zip(indices, prompts, strict=True)],
            "Reference": list(map(self.questions.reference, prompts)),
            heading: ["(out of memory)" if answer is None else answer for answer in answers],
        }

    def _question(self, index: int, prompt: Prompt) -> str:
        """A text that is trained whole has none, and the model goes on from its first part."""
        if self.eval_set.last_chosen(index).last_answer_start():
            return self.eval_set.origin(index).question
        return self.questions.chat.tokenizer.decode(prompt.ids)

    def _held_out_loss(self) -> dict[str, Any]:
        if not (count := len(self.eval_set)):
            return {}
        objective, world, counts = self.objective, self.world, Counter[str]()
        totals = torch.zeros(len(objective.metrics), dtype=torch.float64, device=world.device)
        losses, loss_counts = np.zeros(count), np.zeros(count)
        with bars.phase("Evaluating", count) as update:

            def score(batch: Batch) -> Scores:
                scores = objective.score(self.policy, batch)
                update(advance=len(set(scores.group_of_loss)) * world.size)
                return scores

            for start in range(0, count, _GROUPS_AT_ONCE):
                groups = [self.eval_set[index] for index in range(count)[start : start + _GROUPS_AT_ONCE]]
                objective.prepare(groups, self.scorer)
                counts.update(objective.counts(groups))
                loss_counts[start : start + len(groups)] = [objective.counts([group])["loss"] for group in groups]
                for batch, scores in self.scorer.passes(share_out(groups, world.size)[world.rank], score):
                    totals += torch.stack([scores.metrics[name].to(totals) for name in objective.metrics])
                    if len(batch.labels):  # FSDP's filler has none.
                        np.add.at(
                            losses,
                            scores.group_of_loss - self.eval_set.first_index,
                            scores.losses.double().cpu().numpy(),
                        )
        losses = np.sum(world.all_gather(losses), axis=0)
        self._row_scores, self._scored_step = worst_first(self.eval_set, losses, loss_counts), self.scorer.state.step
        summed = dict(zip(objective.metrics, world.all_reduce(totals).tolist(), strict=True))
        means = {name: total / counts[name] for name, total in summed.items() if counts[name]}
        if not math.isfinite(loss := float(losses.sum()) / counts["loss"]):
            return {"eval_loss": None}
        return {
            f"eval_{name}": value for name, value in ({"loss": loss} | objective.eval_metrics(loss) | means).items()
        }

    def _answer_scores(self) -> dict[str, float]:
        questions, scores = self.questions, dict[str, float]()
        if questions.for_text:
            scores |= score_answers(*self._answers_and_references(questions.for_text), questions.metrics)
        if questions.call_reader:
            scores |= questions.call_reader.score(*self._answers_and_references(questions.for_calls))
        return scores

    def _answers_and_references(self, prompts: list[Prompt]) -> tuple[list[str], list[str]]:
        answers = self.answerer.answers(prompts, self.cutoff_len or 2**31, self.scorer.token_budget)
        if None in answers:
            raise Failure("there is no memory to answer the held-out prompts. Leave out --val_metrics and resume.")
        return [str(text).strip() for text in answers], [self.questions.reference(prompt).strip() for prompt in prompts]

    def _mmlu(self) -> dict[str, Any]:
        if not (mmlu := self.mmlu):
            return {}
        numbers = range(self.world.rank, len(mmlu.groups), self.world.size)
        picks: dict[int, int] = {}
        with bars.phase("Scoring MMLU", len(numbers)) as update:

            def letter_logits(batch: Batch) -> torch.Tensor:
                update(advance=len(batch.labels))
                return self.policy.logits(batch, mmlu.letter_ids)

            scored = self.scorer.passes([mmlu.groups[number] for number in numbers], letter_logits)
        for batch, logits in scored:
            letters = logits.argmax(1).tolist()
            picks |= {numbers[index]: letter for index, letter in zip(batch.group_of_label, letters, strict=True)}
        return mmlu.score({number: pick for part in self.world.all_gather(picks) for number, pick in part.items()})


def _shortened(text: str) -> str:
    return text[:_SHOWN_CHARACTERS] + " (...)" * (len(text) > _SHOWN_CHARACTERS)
