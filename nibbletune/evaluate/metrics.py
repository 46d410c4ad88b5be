"""Scores of generated answers against their references."""

import numpy as np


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
