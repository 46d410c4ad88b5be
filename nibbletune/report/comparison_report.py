"""How --compare ends: a table of the runs, the best first, and a page with the rows on which they disagree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nibbletune import runs
from nibbletune.io import console
from nibbletune.report import examples, page
from nibbletune.report.figures import named_scores
from nibbletune.runs.state import LogLine, Ranking
from nibbletune.scoring.rewards import Rewards
from nibbletune.scoring.scores import Mark, Score
from nibbletune.scoring.tally import sign_test, tallies_in
from nibbletune.train.compared_runs import HEADING, ComparedRuns

_SIGNIFICANCE = 0.05
_DISAGREEMENTS_SHOWN = 20

MarksByQuestion = dict[tuple[int, int], Mark]  # By the row, and the number of the question in it.


class ScoredRun(NamedTuple):
    """One run's evaluation."""

    name: str
    results: LogLine
    scores: Sequence[Score]
    loss_basis: object  # Two losses compare if this is equal,
    reward_basis: object  # and two rewards if this is.

    def marks(self, score_name: str) -> MarksByQuestion:
        by_row: dict[int, list[Mark]] = {}
        for mark in next(score for score in self.scores if score.name == score_name).marks:
            by_row.setdefault(mark.answer.case.origin.row, []).append(mark)
        return {(row, number): mark for row, marks in by_row.items() for number, mark in enumerate(marks)}


def finish(compared: ComparedRuns, scored: list[ScoredRun], ranks: int) -> dict[str, Any]:
    """Returns the first run's results in the table, and those of all under `runs`."""
    shared = [score.name for score in scored[0].scores if all(f"eval_{score.name}" in run.results for run in scored)]
    if len({run.reward_basis for run in scored}) > 1:
        shared = [name for name in shared if name != Rewards.name]
    counted = [name for name in shared if all(name in tallies_in(run.results) for run in scored)]
    options = compared.configs[scored[0].name].evaluation
    if shared and "metric_for_best_model" not in compared.config.given:
        options = replace(options, metric_for_best_model=shared[0])
    ranking = Ranking.of(options)
    tested = ranking.name if ranking.name in counted else next(iter(counted), None)
    losses_compare = len({run.loss_basis for run in scored}) == 1

    if ranking.name in shared or losses_compare:
        scored = sorted(scored, key=lambda run: ranking.place_of(run.results))
        findings = [f"The best run is {scored[0].name}, by {ranking}."]
    else:
        findings = ["The runs are not ranked. --val_metrics would rank them by their answers."]
    if tested:
        findings += [_difference(scored[0], other, tested) for other in scored[1:]]
    if not losses_compare and any("eval_loss" in run.results for run in scored):
        findings.append("The runs differ in their tokens or their objective, so their losses do not compare.")
    table = _table(scored, tested)
    report = compared.folder / runs.REPORT
    compared.folder.mkdir(parents=True, exist_ok=True)
    page.write_page(
        report,
        name=compared.folder.resolve().name,
        status=f"{HEADING} {len(scored)} runs. This page quotes your data. Check it before you share it",
        findings=findings,
        trials=table,
        tables={"Rows that some runs get right and others wrong": _disagreements(scored, tested)} if tested else {},
        command=page.command_line(compared.config, ranks),
    )
    console.summary("\n".join([console.columns(table), "", *findings, console.table({"report": str(report)})]))
    results = [{"lora_weights": run.name} | run.results for run in scored]
    return results[0] | {"runs": results}


def _table(scored: list[ScoredRun], tested: str | None) -> list[list[str]]:
    rows = []
    for run in scored:
        row = {"run": run.name}
        if tested:
            tally = tallies_in(run.results)[tested]
            row |= {"right": f"{tally.right:,} of {tally.total:,}", "share": tally.in_percent()}
        rows.append(row | named_scores({key: value for key, value in run.results.items() if key != f"eval_{tested}"}))
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)]


def _difference(best: ScoredRun, other: ScoredRun, score_name: str) -> str:
    """A paired test. Two intervals may overlap where one run is plainly the better."""
    of_best = best.marks(score_name)
    of_other = other.marks(score_name)
    leads = [of_best[question].value - of_other[question].value for question in of_best.keys() & of_other.keys()]
    wins = leads.count(1)
    losses = leads.count(-1)
    chance = sign_test(wins, losses)
    verdict = "more than chance explains" if chance < _SIGNIFICANCE else "which may be chance"
    return (
        f"{best.name} is right on {console.counted(wins, 'row')} where {other.name} is wrong, and the reverse holds "
        f"for {losses:,}, {verdict} (sign test, p = {chance:.2g})."
    )


def _disagreements(scored: list[ScoredRun], score_name: str) -> examples.Rows:
    marks_by_run = {run.name: run.marks(score_name) for run in scored}
    in_all = set.intersection(*map(set, marks_by_run.values()))
    rows = []
    for question in sorted(in_all):
        marks = {name: of_run[question] for name, of_run in marks_by_run.items()}
        if len({mark.value for mark in marks.values()}) == 1:
            continue
        case = marks[scored[0].name].answer.case
        row = {"Question": case.origin.question, "Reference": examples.shortened(case.reference or "")}
        for name, mark in marks.items():
            row[name] = f"{'✓' if mark.value else '✗'} {examples.shortened(mark.answer.text)}"
        rows.append(row)
    return rows[:_DISAGREEMENTS_SHOWN]
