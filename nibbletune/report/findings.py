"""What a run's curves say, in sentences."""

import statistics

from nibbletune.runs.state import LogLine, TrainState

_LEARNT_LOSS = 0.05  # Below this there is little left to learn, and a small change is a large share.
_STEPS_AVERAGED = 5


def good_news(state: TrainState) -> list[str]:
    losses = [line["eval_loss"] for line in _finite_evaluations(state)]
    if len(losses) > 1 and losses[-1] < losses[0]:
        return [f"Held-out loss fell from {losses[0]:.3f} to {losses[-1]:.3f}."]
    return []


def warnings(state: TrainState, history: list[LogLine]) -> list[str]:
    """What the user may want to act on."""
    found = _of_held_out_loss(state)
    losses = [line["loss"] for line in history if line.get("loss") is not None]
    if losses:
        latest = statistics.median(losses[-_STEPS_AVERAGED:])
        if latest > 2 * losses[0] + 1:
            found.append(
                f"The loss rose from {losses[0]:.3f} to {latest:.3f}: the model is ruined. Lower --learning_rate."
            )
    skipped = state.step - state.updates
    if skipped:
        found.append(f"Steps skipped for a gradient that was zero or not finite: {skipped}.")
    return found


def _of_held_out_loss(state: TrainState) -> list[str]:
    if not state.evaluations:
        return ["Nothing was held out, so this run cannot tell learning from memorizing."]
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
        found.append(
            f"Held-out loss has risen since step {evaluations[best]['step']}, a sign of overfitting. "
            "Train for fewer steps, or use --load_best_model_at_end."
        )
    elif len(losses) > 2 and _LEARNT_LOSS < last < losses[-2] * 0.98:
        found.append("Held-out loss was still falling at the last evaluation, so more steps may help.")
    return found


def _finite_evaluations(state: TrainState) -> list[LogLine]:
    return [line for line in state.evaluations if line["eval_loss"] is not None]
