"""How good the model is: held-out loss, generated answers and MMLU, on any number of ranks and in constant memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nibbletune.data.batches import Batch
from nibbletune.data.examples import Example
from nibbletune.data.steps import share_out
from nibbletune.model.decoding import Decoder
from nibbletune.model.scorer import Scorer
from nibbletune.train.job import Job
from nibbletune.train.mmlu import Questions

_EXAMPLES_AT_ONCE = 256
_PROMPTS_AT_ONCE = 8
_SAMPLES, _SAMPLE_TOKENS = 3, 128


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
            for batch in self._batches(share_out(chunk, self.world.size)[self.world.rank]):
                losses, correct = self.scorer.losses(batch)
                totals += torch.stack([losses.sum(), correct.sum(), losses.new_tensor(len(losses))]).to(totals)
        self.world.wait()
        loss, accuracy = (self.world.add_up(totals)[:2] / totals[2]).tolist()
        if not math.isfinite(loss):
            return {"eval_loss": None}
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700)), "eval_token_accuracy": accuracy}

    def benchmarks(self) -> dict[str, Any]:
        """The slow measures, which are taken before and after training only."""
        return self._answer_scores() | self._mmlu()

    def sample_prompts(self) -> list[Prompt]:
        return (
            list(self._prompts(np.unique(np.linspace(0, len(self.held_out) - 1, _SAMPLES).astype(int)).tolist()))
            if len(self.held_out)
            else []
        )

    def answers(self, prompts: list[Prompt], longest: int = _SAMPLE_TOKENS) -> list[str]:
        """Under FSDP every token takes all ranks, so all of them answer everything. Otherwise they share the work."""
        ranks, rank = (1, 0) if self.job.parallel.is_sharded else (self.world.size, self.world.rank)
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        at_once = max(1, min(_PROMPTS_AT_ONCE, self.token_budget // max((len(p.ids) for p in prompts), default=1)))
        groups = [order[start : start + at_once] for start in range(0, len(order), at_once)]
        texts: dict[int, str] = {}
        with self.scorer.stock() as model:
            for group in groups[rank::ranks]:
                limit = min(longest, 2 * max(len(prompts[index].reference) for index in group) + 8)
                answers = self.decoder.answer(model, [prompts[index].ids for index in group], limit)
                texts |= {index: answer.text for index, answer in zip(group, answers, strict=True)}
        texts = {index: text for part in self.world.gather(texts) for index, text in part.items()}
        return [texts[index] for index in range(len(prompts))]

    def _batches(self, examples: list[Example]) -> list[Batch]:
        self.scorer.model.eval()
        batches = self.scorer.batches(examples, self.token_budget, self.job.options.micro_batch_size)
        return self.job.parallel.in_step(batches, self.scorer.filler())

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
        answers = [answer.strip() for answer in self.answers(prompts, longest=int(self.job.options.cutoff_len or 0))]
        return score_answers(answers, [self.decoder.text(prompt.reference).strip() for prompt in prompts], wanted)

    @torch.no_grad()
    def _mmlu(self) -> dict[str, Any]:
        if not self.questions:
            return {}
        numbers = range(self.world.rank, len(self.questions.examples), self.world.size)
        picks: dict[int, int] = {}
        for batch in self._batches([self.questions.examples[number] for number in numbers]):
            letters = self.scorer.logits(batch, self.questions.letter_ids).argmax(1).tolist()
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
