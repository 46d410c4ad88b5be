"""How a sweep ends: a table of its trials, the best first, and a page with their curves."""

import json
import math
import shlex
from typing import Any

from nibbletune import console, runs
from nibbletune.cli import program
from nibbletune.errors import Failure
from nibbletune.evaluate import charts, report
from nibbletune.train.progress import scores
from nibbletune.train.sweep import HEADING, Sweep, Trial

_CURVES_SHOWN = 10


def finish(sweep: Sweep, command: str) -> dict[str, Any]:
    """Returns the best trial's results, and those of all under `trials`."""
    records = [(trial, record) for trial in sweep.trials if (record := trial.finished_record())]
    if not records:
        raise Failure("every trial of the sweep diverged. Try lower learning rates.")
    collapsed = [trial for trial, _ in records if report.collapse_findings(_history(trial))]
    records.sort(key=lambda pair: (pair[0] in collapsed, _held_out_loss(pair[1])))
    ranked, best = [(trial, record["results"]) for trial, record in records], records[0][0]
    scored = {(record["eval_fingerprint"], record["options"]["train_on_inputs"]) for _, record in records}
    findings = _findings(sweep, best, collapsed, scored_alike=len(scored) == 1)
    table = _table(sweep, ranked)
    report.write_page(
        sweep.folder / runs.REPORT,
        name=sweep.folder.resolve().name,
        status=f"{HEADING} {console.counted(len(sweep.trials), 'trial')}",
        findings=[f"The best trial is {best.label}.", *findings],
        trials=table,
        curves=charts.overlaid({trial.label: _history(trial) for trial, _ in ranked[:_CURVES_SHOWN]}),
        command=command,
    )
    for finding in findings:
        console.notice(finding)
    export = f"{program.command('export_hf_checkpoint')} --lora_weights {shlex.quote(str(best.folder))}"
    ending = {"best": best.label, "report": str(sweep.folder / runs.REPORT), "export it": export}
    console.summary(f"{console.columns(table)}\n\n{console.table(ending)}")
    trials = [trial.values | results | {"output_dir": str(trial.folder)} for trial, results in ranked]
    return trials[0] | {"trials": trials}


def _held_out_loss(record: dict[str, Any]) -> float:
    loss = record["results"]["eval_loss"]
    return math.inf if loss is None else float(loss)


def _table(sweep: Sweep, ranked: list[tuple[Trial, dict[str, Any]]]) -> list[list[str]]:
    def final_scores(results: dict[str, Any]) -> dict[str, str]:
        return scores({key: value for key, value in results.items() if f"{key}_before" in results})

    measures, finished = list(final_scores(ranked[0][1])), [trial for trial, _ in ranked]
    rows = [[*trial.cells, *(final_scores(results).get(name, "") for name in measures)] for trial, results in ranked]
    diverged = [
        [*trial.cells, "diverged", *[""] * len(measures[1:])] for trial in sweep.trials if trial not in finished
    ]
    return [[*ranked[0][0].values, *measures], *rows, *diverged]


def _findings(sweep: Sweep, best: Trial, collapsed: list[Trial], scored_alike: bool) -> list[str]:
    found, rates = [], sorted({trial.values.get("learning_rate", 0) for trial in sweep.trials})
    if collapsed:
        labels = "; ".join(trial.label for trial in collapsed)
        found.append(f"The chosen answers' likelihood collapsed in {labels}. Such trials rank last at any loss.")
    if len(rates) > 1 and (rate := best.values["learning_rate"]) in (rates[0], rates[-1]):
        side = "lowest" if rate == rates[0] else "highest"
        found.append(f"The best learning rate is the {side} that was tried, so a better one may lie beyond it.")
    if not scored_alike or best.values.keys() & {*vars(best.config.objective)}:
        found.append("The trials differ in their held-out tokens or their objective, so their losses may not compare.")
    return found


def _history(trial: Trial) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (trial.folder / runs.METRICS).read_text().splitlines()]
