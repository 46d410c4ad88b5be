"""What a run on rewards tells its user: a step's figures, the progress bar's text, the charts and the warnings."""

import statistics
from collections.abc import Sequence

import numpy as np

from nibbletune.objectives.advantages import are_tied
from nibbletune.objectives.rollouts import Sample
from nibbletune.runs.state import LogLine, series
from nibbletune.scoring.rewards import Judgement, Rewards

_LENGTH_FLAGS = "--max_completion_length, and any --cutoff_len"
_STEPS_AVERAGED = 10
_NEARLY_ALL = 0.9
_MOST_CUT = 0.5
_LARGEST_GAP = 0.1  # In nats a token. Rounding in bfloat16 gives less.


def with_rewards(samples: Sequence[Sample], judgement: Judgement, rewards: Rewards) -> list[Sample]:
    names = [function.name for function in rewards.functions]
    columns = {name: values for name, values in judgement.logged_columns.items() if len(values) == len(samples)}
    rewarded = []
    for place, (sample, by_function) in enumerate(zip(samples, judgement.by_function, strict=True)):
        details: dict[str, object] = {"rewards": dict(zip(names, map(_or_none, by_function), strict=True))}
        if columns:
            details["logged"] = {name: values[place] for name, values in columns.items()}
        rewarded.append(sample._replace(reward=_or_none(rewards.total(by_function)), details=details))
    return rewarded


def _or_none(value: np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)


def figures(rewards: np.ndarray, by_function: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Each reward's mean over the completions that it applies to, and the share of the groups that are tied."""
    columns = {"reward": rewards} | dict(zip(names, np.moveaxis(by_function, -1, 0), strict=True))
    means = {name: float(np.nanmean(values)) for name, values in columns.items() if not np.isnan(values).all()}
    return means | {"tied_share": float(are_tied(rewards).mean())}


def why_idle(rewards: np.ndarray, is_cut: np.ndarray) -> str:
    """Why no completion of a step has an advantage, and what to change."""
    if np.isnan(rewards).all():
        return "no reward applies to any completion. Check that the functions return numbers for these rows."
    if not are_tied(rewards).all():
        return f"the completions that differ in reward were cut, and so are masked. Raise {_LENGTH_FLAGS}."
    values = np.unique(rewards[~np.isnan(rewards)])
    how = f"every completion has a reward of {values[0]:g}" if len(values) == 1 else "each has one reward"
    if is_cut.mean() > _MOST_CUT:
        remedy = f"Most completions were cut, so raise {_LENGTH_FLAGS}"
    else:
        remedy = "Give partial credit, try easier or harder prompts, or raise --num_generations or --temperature"
    return f"every group is tied: {how}, and the model learns only from differences. {remedy}."


def progress_text(line: LogLine, log_keys: Sequence[str]) -> str:
    parts = [f"reward {line['reward']:.3f}"] if "reward" in line else []
    if len(log_keys) > 1:
        each = [f"{name.partition('/')[2]} {line[name]:.3g}" for name in log_keys if name in line]
        parts.append(f"({', '.join(each)})")
    parts.append(f"length {line['completion_length']:.0f}")
    parts.append(f"cut {line['cut_share']:.0%}")
    parts.append(f"tied {line['tied_share']:.0%}")
    parts.append(f"entropy {line['entropy']:.2f}")
    return "  ".join(parts)


def charts(log_keys: Sequence[str], has_kl: bool) -> dict[str, str]:
    panels = {"Reward": "reward"}
    if len(log_keys) > 1:
        panels |= {f"Reward: {name.partition('/')[2]}": name for name in log_keys}
    panels |= {
        "Completions' length": "completion_length",
        "Share of completions cut": "cut_share",
        "Share of groups tied": "tied_share",
        "Entropy": "entropy",
    }
    return panels | {"KL from the reference": "kl"} if has_kl else panels


def warnings(history: list[LogLine]) -> list[str]:
    def lately(name: str) -> float:
        return statistics.fmean(list(series(history, name).values())[-_STEPS_AVERAGED:] or [0])

    found = []
    if lately("tied_share") >= _NEARLY_ALL:
        found.append(
            f"In the last steps, {lately('tied_share'):.0%} of the groups were tied, at a mean reward of "
            f"{lately('reward'):.3g}, and tied groups teach nothing. If that reward is good, the task is learnt: stop, "
            "or add harder prompts. If not, give partial credit, or raise --num_generations or --temperature."
        )
    if lately("cut_share") > _MOST_CUT:
        found.append(
            f"In the last steps, {lately('cut_share'):.0%} of the completions were cut, so their rewards may be for "
            f"half an answer. Raise {_LENGTH_FLAGS}."
        )
    if lately("sampler_gap") > _LARGEST_GAP:
        found.append(
            f"Sampling and training disagree by {lately('sampler_gap'):.2f} on a token's log-probability, so the run "
            "may drift. Try float32, with --bf16 False --fp16 False."
        )
    return found
