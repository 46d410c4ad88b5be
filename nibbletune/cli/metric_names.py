"""--val_metrics, --reward_funcs and --metric_for_best_model, checked without running a user's code."""

from collections.abc import Sequence

from nibbletune.cli import functions
from nibbletune.config.metrics import METRICS, NO_METRIC, user_functions
from nibbletune.config.options import TrainConfig
from nibbletune.io import console
from nibbletune.io.errors import UsageError

FLAG = "--val_metrics"
REWARDS_FLAG = "--reward_funcs"


def checked(words: Sequence[str], flag: str = FLAG) -> tuple[str, ...]:
    """Each metric once, with the built-in ones in lower case."""
    names = tuple(dict.fromkeys(word if functions.is_location(word) else word.lower() for word in words))
    built_in = [*METRICS, NO_METRIC] if flag == FLAG else list(METRICS)
    for name in names:
        if functions.is_location(name):
            functions.check(name, flag)
        elif name not in built_in:
            raise UsageError(
                f"{flag} cannot be {name!r}. Choose from {', '.join(built_in)}, or name a function as FILE.py:NAME."
            )
    if NO_METRIC in names and len(names) > 1:
        raise UsageError(f"{flag} {NO_METRIC} scores nothing, so it conflicts with the others. Keep one.")
    scores = score_names(names)
    for score in scores:
        if scores.count(score) > 1:
            raise UsageError(f"{flag} has two scores that are called {score}. Rename a function.")
    return names


def score_names(metrics: Sequence[str]) -> list[str]:
    built_in = [score for name in metrics for score in METRICS.get(name, ())]
    return built_in + [functions.name_of(location) for location in user_functions(metrics)]


def with_metrics_settled(config: TrainConfig) -> TrainConfig:
    """A built-in score that ranks is added to the metrics. A function never is: a run's record may have named it."""
    metrics = checked(config.evaluation.val_metrics)
    ranked_by = config.evaluation.metric_for_best_model
    if ranked_by not in score_names(metrics):
        ranked_by = ranked_by.removeprefix("eval_")
    if ranked_by not in score_names(metrics) and NO_METRIC not in metrics:
        ranked_by = METRICS.get(ranked_by, [ranked_by])[0]
        metrics += tuple(name for name, scores in METRICS.items() if ranked_by in scores and name not in metrics)
    rewards = checked(config.objective.reward_funcs, REWARDS_FLAG)
    return config.updated(val_metrics=metrics, metric_for_best_model=ranked_by, reward_funcs=rewards)


def warn_of_idle_ranking(config: TrainConfig) -> None:
    """For a job that is no sweep."""
    options = config.evaluation
    if options.early_stopping_patience or options.load_best_model_at_end or options.compare:
        return
    for name in sorted(config.given & {"metric_for_best_model", "greater_is_better"}):
        console.notice(
            f"--{name} has no effect without --early_stopping_patience, --load_best_model_at_end, --sweep or --compare."
        )
