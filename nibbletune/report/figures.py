"""Numbers from metrics.jsonl, as people read them."""

from nibbletune.runs.state import LogLine

_NAMES = {"eval_loss": "held-out loss", "eval_reward": "held-out reward"}


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.4f}"


def speed(figures: LogLine) -> str:
    """Of a step, or of a run."""
    if "sampled_tokens_per_second" in figures:
        return f"{figures['sampled_tokens_per_second']:,.0f} sampled tokens/s"
    return f"{figures['tokens_per_second']:,.0f} tokens/s"


def named_scores(evaluation: LogLine) -> dict[str, str]:
    """An evaluation's figures, under their names in words."""
    return {
        _NAMES.get(key, key).removeprefix("eval_").replace("_", " "): figure(value)
        for key, value in evaluation.items()
        if value is None or isinstance(value, float)
    }
