"""Numbers from metrics.jsonl, as people read them."""

from nibbletune.runs.state import LogLine


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.4f}"


def named_scores(evaluation: LogLine) -> dict[str, str]:
    """An evaluation's figures, under their names in words."""
    return {
        key.replace("eval_loss", "held-out loss").removeprefix("eval_").replace("_", " "): figure(value)
        for key, value in evaluation.items()
        if value is None or isinstance(value, float)
    }
