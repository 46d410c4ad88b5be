"""How good the model is: held-out loss, generated answers and MMLU, on any number of ranks and in constant memory."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from nibbletune import console
from nibbletune.data.batches import Batch
from nibbletune.data.examples import Example
from nibbletune.data.steps import share_out
from nibbletune.errors import Failure
from nibbletune.model.decoding import Decoder
from nibbletune.model.scorer import Scorer
from nibbletune.train import memory
from nibbletune.train.job import Job
from nibbletune.train.mmlu import Questions

_EXAMPLES_AT_ONCE = 256
_PROMPTS_AT_ONCE = 8
_SAMPLES, _SAMPLE_TOKENS = 3, 128
_SMALLEST_BUDGET = 16
_NO_MEMORY_FOR_METRICS = "there is no memory to answer the held-out prompts. Leave out --val_metrics and resume."

Score = TypeVar("Score")


class Prompt(NamedTuple):
    ids: list[int]
    reference: list[int]


class Evaluator:
    def __init__(self, job: Job, scorer: Scorer, questions: Questions | None, token_budget: int) -> None:
        self.job, self.world, self.scorer, self.questions = job, job.world, scorer, questions
        self.held_out, self.token_budget = job.data.held_out, token_budget
        self.decoder = Decoder(job.base, job.encoder, job.world.device)

    @torch.no_grad()
    def held_out_loss(self) -> dict[str, Any]:
        if not len(self.held_out):
            return {}
        totals = torch.zeros(3, dtype=torch.float64, device=self.world.device)
        for start in range(0, len(self.held_out), _EXAMPLES_AT_ONCE):
            chunk = [self.held_out[i] for i in range(start, min(start + _EXAMPLES_AT_ONCE, len(self.held_out)))]
            mine = share_out(chunk, self.world.size)[self.world.rank]
            for _, (losses, correct) in self._scored(mine, self.scorer.losses):
                totals[0] += losses.sum().to(totals)
                totals[1] += correct.sum().to(totals)
                totals[2] += len(losses)
        self.world.wait()
        loss, accuracy = (self.world.add_up(totals)[:2] / totals[2]).tolist()
        if not math.isfinite(loss):
            return {"eval_loss": None}
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700)), "eval_token_accuracy": accuracy}

    def benchmarks(self) -> dict[str, Any]:
        """The slow measures, which are taken before and after training only."""
        return self._answer_scores() | self._mmlu()

    def sample_prompts(self) -> list[Prompt]:
        """For the report. They are not worth gathering every layer for every token."""
        if not len(self.held_out) or not self.job.parallel.can_hold_model:
            return []
        return list(self._prompts(np.unique(np.linspace(0, len(self.held_out) - 1, _SAMPLES).astype(int)).tolist()))

    def sample_answers(self) -> list[str]:
        answers = self._answers(self.sample_prompts(), _SAMPLE_TOKENS)
        if missing := answers.count(None):
            console.notice(f"there was no memory to answer {console.counted(missing, 'prompt')} for the report.")
        return ["(out of memory)" if answer is None else answer for answer in answers]

    def _answers(self, prompts: list[Prompt], longest: int) -> list[str | None]:
        """None where memory ran out. Ranks share the prompts, unless none can hold the model alone."""
        if not prompts:
            return []
        parallel, world = self.job.parallel, self.world
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        at_once = max(1, min(_PROMPTS_AT_ONCE, self.token_budget // len(prompts[order[-1]].ids)))
        groups = [order[start : start + at_once] for start in range(0, len(order), at_once)]
        texts: dict[int, str] = {}

        def answer(group: list[int]) -> None:
            limit = min(longest, 2 * max(len(prompts[index].reference) for index in group) + 8)
            # Rounding may give a rank other tokens. If it stopped before the others, they would wait for ever.
            agree = None if parallel.can_hold_model else lambda stopped: world.from_main(lambda: stopped)
            answers = self.decoder.answer(model, [prompts[index].ids for index in group], limit, agree=agree)
            texts.update(zip(group, (answer.text for answer in answers), strict=True))

        with self.scorer.stock() as model:
            if parallel.can_hold_model:
                with parallel.whole_model():
                    for group in groups[world.rank :: world.size]:
                        self._answer_in_parts(answer, group)
            elif not all(memory.fits(answer, group) for group in groups):
                raise Failure(_NO_MEMORY_FOR_METRICS)
        texts = {index: text for part in reversed(world.gather(texts)) for index, text in part.items()}
        return [texts.get(index) for index in range(len(prompts))]

    def _answer_in_parts(self, answer: Callable[[list[int]], None], group: list[int]) -> None:
        if not memory.fits(answer, group):
            memory.return_freed_memory()
            if half := len(group) // 2:
                console.notice(f"out of memory with {len(group)} prompts at once; answering fewer at a time.")
                self._answer_in_parts(answer, group[:half])
                self._answer_in_parts(answer, group[half:])

    def _scored(self, examples: list[Example], score: Callable[[Batch], Score]) -> list[tuple[Batch, Score]]:
        """If any rank runs out of memory, all start again with smaller passes."""
        results: list[tuple[Batch, Score]] = []
        self.scorer.model.eval()
        while True:
            batches = self.scorer.batches(examples, self.token_budget, self.job.options.micro_batch_size)
            fitted = self.job.parallel.run_passes(
                batches, self.scorer.filler(), lambda b: results.append((b, score(b)))
            )
            failed_at = max(
                self.world.gather(0 if fitted else max((batch.input_ids.size for batch in batches), default=1))
            )
            if not failed_at:
                return results
            if self.token_budget <= _SMALLEST_BUDGET:
                raise Failure(
                    "out of memory in evaluation, even on one example at a time. The steps so far are saved. "
                    "Free some memory and resume, or start again with a smaller --cutoff_len."
                )
            self.token_budget = min(self.token_budget, failed_at) // 2
            console.notice(f"out of memory in evaluation; repeating it with up to {self.token_budget:,} tokens a pass.")
            results.clear()
            memory.return_freed_memory()

    def _prompts(self, indices: list[int]) -> Iterator[Prompt]:
        """Each example up to its last answer. A text that is trained whole is cut in the middle."""
        for index in indices:
            ids, is_answer = self.held_out.with_answer_marks(index)
            starts = np.flatnonzero(is_answer[1:] & ~is_answer[:-1]) + 1
            start = starts[-1] if len(starts) else min(len(ids) // 2, _SAMPLE_TOKENS)
            yield Prompt(ids[:start].tolist(), ids[start:].tolist())

    def _answer_scores(self) -> dict[str, float]:
        if not (wanted := self.job.options.val_metrics):
            return {}
        prompts = list(self._prompts(list(range(len(self.held_out)))))
        answers = [a.strip() for a in self._answers(prompts, int(self.job.options.cutoff_len or 0)) if a is not None]
        if len(answers) < len(prompts):
            raise Failure(_NO_MEMORY_FOR_METRICS)
        return score_answers(answers, [self.decoder.text(prompt.reference).strip() for prompt in prompts], wanted)

    @torch.no_grad()
    def _mmlu(self) -> dict[str, Any]:
        if not self.questions:
            return {}
        numbers = range(self.world.rank, len(self.questions.examples), self.world.size)
        picks: dict[int, int] = {}
        letter_logits = partial(self.scorer.logits, tokens=self.questions.letter_ids)
        for batch, logits in self._scored([self.questions.examples[number] for number in numbers], letter_logits):
            letters = logits.argmax(1).tolist()
            picks |= {numbers[index]: letter for index, letter in zip(batch.example_of_label, letters, strict=True)}
        return self.questions.score(
            {number: pick for part in self.world.gather(picks) for number, pick in part.items()}
        )


def score_answers(answers: list[str], references: list[str], wanted: tuple[str, ...]) -> dict[str, float]:
    pairs, scores = list(zip(references, answers, strict=True)), {}
    if "exact_match" in wanted:
        scores["eval_exact_match"] = sum(reference == answer for reference, answer in pairs) / len(pairs)
    if "bleu" in wanted:
        import sacrebleu

        scores["eval_bleu"] = sacrebleu.corpus_bleu(answers, [references]).score
    if "rouge" in wanted:
        from rouge_score.rouge_scorer import RougeScorer

        results = [RougeScorer(["rouge1", "rouge2", "rougeL"]).score(*pair) for pair in pairs]
        scores |= {f"eval_{kind}": float(np.mean([row[kind].fmeasure for row in results])) for kind in results[0]}
    return scores
