"""How a sweep ends: a table of its trials, the best first, and a page with their curves."""

import json
import shlex
from typing import Any, NamedTuple

from nibbletune import runs
from nibbletune.cli import program
from nibbletune.io import console
from nibbletune.io.errors import Failure
from nibbletune.objectives.registry import objective_class
from nibbletune.report import charts, page
from nibbletune.report.figures import named_scores
from nibbletune.runs.record import RunRecord
from nibbletune.runs.state import LogLine, Ranking
from nibbletune.train.sweep import HEADING, Sweep, Trial

_CURVES_SHOWN = 10


class _Outcome(NamedTuple):
    """A trial that finished."""

    trial: Trial
    record: RunRecord
    has_collapsed: bool

    def rank(self) -> tuple[bool, tuple[float, float]]:
        """The lowest is the best."""
        return self.has_collapsed, Ranking.of(self.record.config.evaluation).place_of(self.record.results)

    def scores(self) -> dict[str, str]:
        results = self.record.results
        shown = [name for name in results if f"{name}_before" in results or name == "general_kl"]
        return named_scores({name: results[name] for name in shown})


def finish(sweep: Sweep, ranks: int) -> dict[str, Any]:
    """Returns the best trial's results, and those of all under `trials`."""
    outcomes = sorted(filter(None, map(_outcome, sweep.trials)), key=_Outcome.rank)
    if not outcomes:
        raise Failure("every trial of the sweep diverged or learnt nothing. The note after each says what to change.")
    best = outcomes[0].trial
    ranking = Ranking.of(outcomes[0].record.config.evaluation)
    histories = {outcome.trial.label: _history(outcome.trial) for outcome in outcomes[:_CURVES_SHOWN]}
    findings = _findings(sweep, outcomes)
    table = _table(sweep, outcomes)
    page.write_page(
        sweep.folder / runs.REPORT,
        name=sweep.folder.resolve().name,
        status=f"{HEADING} {console.counted(len(sweep.trials), 'trial')}",
        findings=[f"The best trial is {best.label}. They are ranked by {ranking}.", *findings],
        trials=table,
        curves=charts.overlaid(histories, objective_class(best.config.objective.objective).judged_by),
        command=page.command_line(sweep.config, ranks),
    )
    for finding in findings:
        console.notice(finding)
    ending = {
        "best": best.label,
        "report": str(sweep.folder / runs.REPORT),
        "export it": f"{program.command('export_hf_checkpoint')} --lora_weights {shlex.quote(str(best.folder))}",
    }
    console.summary(f"{console.columns(table)}\n\n{console.table(ending)}")
    results = [trial.values | record.results | {"output_dir": str(trial.folder)} for trial, record, _ in outcomes]
    return results[0] | {"trials": results}


def _outcome(trial: Trial) -> _Outcome | None:
    record = trial.finished_record()
    if record is None:
        return None
    collapse = objective_class(trial.config.objective.objective).find_collapse(_history(trial))
    return _Outcome(trial, record, has_collapsed=collapse is not None)


def _table(sweep: Sweep, outcomes: list[_Outcome]) -> list[list[str]]:
    measures = list(outcomes[0].scores())
    rows = [[*outcomes[0].trial.values, *measures]]
    for outcome in outcomes:
        scores = outcome.scores()
        rows.append([*outcome.trial.cells, *(scores.get(name, "") for name in measures)])
    finished = {outcome.trial.folder for outcome in outcomes}
    for trial in sweep.trials:
        if trial.folder not in finished:
            rows.append([*trial.cells, "failed", *[""] * len(measures[1:])])
    return rows


def _findings(sweep: Sweep, outcomes: list[_Outcome]) -> list[str]:
    found = []
    collapsed = [outcome.trial.label for outcome in outcomes if outcome.has_collapsed]
    if collapsed:
        found.append(
            f"Training collapsed in {'; '.join(collapsed)}. Such trials rank last at any loss; see their reports."
        )

    best = outcomes[0].trial
    rates = sorted({trial.values.get("learning_rate", 0) for trial in sweep.trials})
    if len(rates) > 1 and best.values["learning_rate"] in (rates[0], rates[-1]):
        side = "lowest" if best.values["learning_rate"] == rates[0] else "highest"
        found.append(f"The best learning rate is the {side} that was tried, so a better one may lie beyond it.")

    held_out = {(record.eval_fingerprint, record.config.prompts.train_on_inputs) for _, record, _ in outcomes}
    sweeps_the_objective = best.values.keys() & vars(best.config.objective).keys()
    if all("eval_loss" not in outcome.record.results for outcome in outcomes):
        if len(held_out) > 1 or sweeps_the_objective & {"reward_funcs", "reward_weights"}:
            found.append("The trials differ in their held-out prompts or their rewards, so they may not compare.")
    elif len(held_out) > 1 or sweeps_the_objective:
        found.append("The trials differ in their held-out tokens or their objective, so their losses may not compare.")
    if len({record.results.get("eval_examples") for _, record, _ in outcomes}) > 1:
        found.append("The trials' answers were scored on samples of different sizes. --val_metrics scores every row.")
    return found


def _history(trial: Trial) -> list[LogLine]:
    return [json.loads(line) for line in (trial.folder / runs.METRICS).read_text().splitlines()]
