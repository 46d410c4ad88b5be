"""Scores of generated answers against their references."""

import numpy as np


def score_answers(answers: list[str], references: list[str], wanted: tuple[str, ...]) -> dict[str, float]:
    pairs = list(zip(references, answers, strict=True))
    scores = {}
    if "exact_match" in wanted:
        scores["eval_exact_match"] = sum(reference == answer for reference, answer in pairs) / len(pairs)
    if "bleu" in wanted:
        import sacrebleu

        scores["eval_bleu"] = sacrebleu.corpus_bleu(answers, [references]).score
    if "rouge" in wanted:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
        by_pair = [scorer.score(reference, answer) for reference, answer in pairs]
        for kind in by_pair[0]:
            scores[f"eval_{kind}"] = float(np.mean([pair_scores[kind].fmeasure for pair_scores in by_pair]))
    return scores
