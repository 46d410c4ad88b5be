"""What a run's curves say, in sentences."""

import statistics

from nibbletune.runs.state import LogLine, TrainState, series

_LEARNT_LOSS = 0.05  # Below this there is little left to learn, and a small change is a large share.
_STEPS_AVERAGED = 5
_UNMEASURED = {"loss": "Nothing was held out", "reward": "No held-out reward was measured"}


def good_news(state: TrainState, judged_by: str) -> list[str]:
    values = list(series(state.evaluations, f"eval_{judged_by}").values())
    if len(values) < 2 or values[-1] == values[0]:
        return []
    has_fallen = values[-1] < values[0]
    if has_fallen != (judged_by == "loss"):
        return []
    return [f"Held-out {judged_by} {'fell' if has_fallen else 'rose'} from {values[0]:.3f} to {values[-1]:.3f}."]


def warnings(state: TrainState, history: list[LogLine], judged_by: str, steps_per_epoch: int) -> list[str]:
    """What the user may want to act on."""
    found = (
        [] if state.evaluations else [f"{_UNMEASURED[judged_by]}, so this run cannot tell learning from memorizing."]
    )
    if judged_by == "loss":
        found += _of_held_out_loss(state, steps_per_epoch) + _of_training_loss(history)
    else:
        found += _of_held_out_reward(state)
    skipped = state.step - state.updates - state.idle_steps
    if skipped:
        found.append(f"Steps skipped for a gradient that was zero or not finite: {skipped}.")
    return found


def _of_training_loss(history: list[LogLine]) -> list[str]:
    losses = list(series(history, "loss").values())
    if not losses:
        return []
    latest = statistics.median(losses[-_STEPS_AVERAGED:])
    if latest <= 2 * losses[0] + 1:
        return []
    return [f"The loss rose from {losses[0]:.3f} to {latest:.3f}: the model is ruined. Lower --learning_rate."]


def _of_held_out_reward(state: TrainState) -> list[str]:
    rewards = list(series(state.evaluations, "eval_reward").values())
    if len(rewards) < 2 or rewards[-1] > rewards[0]:
        return []
    return ["Held-out reward is no higher than before training. Read the completions, and check the learning rate."]


def _of_held_out_loss(state: TrainState, steps_per_epoch: int) -> list[str]:
    evaluations = _finite_evaluations(state)
    if len(evaluations) < 2:
        return []
    losses = [line["eval_loss"] for line in evaluations]
    last = losses[-1]
    best = losses.index(min(losses))
    found = []
    if last >= losses[0]:
        found.append("Held-out loss is no lower than before training. Check the data and the learning rate.")
    if best and last > max(losses[best] * 1.01, _LEARNT_LOSS):
        advice = "a sign of overfitting. Train for fewer steps"
        if evaluations[-1]["step"] <= steps_per_epoch:
            advice = "though no row was seen twice. Hold out more rows, lower --learning_rate"
        since = evaluations[best]["step"]
        found.append(f"Held-out loss has risen since step {since}, {advice}, or use --load_best_model_at_end.")
    elif len(losses) > 2 and _LEARNT_LOSS < last < losses[-2] * 0.98:
        found.append("Held-out loss was still falling at the last evaluation, so more steps may help.")
    return found


def _finite_evaluations(state: TrainState) -> list[LogLine]:
    return [line for line in state.evaluations if line["eval_loss"] is not None]
