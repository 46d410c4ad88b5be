"""What a run's answers say, in sentences: to its held-out prompts, and to general ones."""

from collections.abc import Sequence

from nibbletune.evaluate.drift import GeneralAnswer
from nibbletune.report.examples import shortened
from nibbletune.runs.state import LogLine
from nibbletune.scoring.scores import Score, headline
from nibbletune.scoring.tally import tallies_in

_HIGH_GENERAL_KL = 0.2  # docs/evaluation.md shows what answers are like on either side of it.
_MOST_CUT = 0.1  # Of the answers.
_QUOTED_CHARACTERS = 60


def right_answers(before: LogLine, after: LogLine) -> str | None:
    """So many of so many right, by the first score that counts that."""
    tallies = tallies_in(after)
    if not tallies:
        return None
    name = next(iter(tallies))
    earlier = tallies_in(before).get(name)
    comparison = f"; before training, {earlier.right:,} of {earlier.total:,}" if earlier else ""
    return f"{tallies[name]}, by {name}{comparison}"


def warnings(before: LogLine, scores: Sequence[Score]) -> list[str]:
    """What the user may want to act on, given the trained model's scores."""
    score = headline(scores)
    if not score or not score.tally:
        return []
    found = []
    earlier = tallies_in(before).get(score.name)
    if not score.tally.right:
        found.append(
            f"No held-out answer is right by {score.name}. The report shows some. If other wordings are right too, "
            "score with another --val_metrics."
        )
    elif earlier and score.value <= earlier.share and score.value < 1:
        found.append("No more answers are right than before training. Check the data and the learning rate.")
    cut = sum(mark.answer.is_cut for mark in score.marks)
    if cut > _MOST_CUT * len(score.marks):
        found.append(f"{cut:,} of the {len(score.marks):,} answers ran on far past their references, and were cut.")
    return found


def forgetting(general_kl: float | None, answers: Sequence[GeneralAnswer], has_remedy: bool) -> list[str]:
    if general_kl is None or general_kl < _HIGH_GENERAL_KL:
        return []
    sentences = [f"The model has moved far from its start on general prompts: general_kl is {general_kl:.2f}."]
    changed = [answer for answer in answers if answer.after != answer.before]
    if changed:
        example = min(changed, key=lambda answer: len(answer.after) / max(1, len(answer.before)))
        sentences.append(f"To {example.prompt!r} it now answers {shortened(example.after, _QUOTED_CHARACTERS)!r}.")
    remedy = "raise --general_kl_weight" if has_remedy else "train with --general_kl_weight 1"
    sentences.append(f"If it should do more than this one task, {remedy}.")
    return [" ".join(sentences)]
