"""report.html: one self-contained page on how a run is going."""

import statistics
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from nibbletune import console, files, runs
from nibbletune.cli import flags, program
from nibbletune.evaluate import charts
from nibbletune.options import TrainConfig
from nibbletune.train.checkpoints import TrainState
from nibbletune.train.progress import scores
from nibbletune.train.run_dir import RunDir

# Falls in the log-probability of a token. Between these two, one of half its size is a collapse.
_SMALLEST_COLLAPSE, _CERTAIN_COLLAPSE = 0.2, 0.5
_LEARNT_LOSS = 0.05  # Below this there is little left to learn, and a small change is a large share.
_QUOTES_DATA = "This page quotes your data; no other file of the run does. Check it before you share the folder"
_ONE_OFF_FLAGS = {"config", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "dump_examples"}


def command_line(config: TrainConfig, ranks: int) -> str:
    declared, values = config.declared(), config.as_dict()
    chosen = config.given | {name for name in config.implied if values[name] != declared[name].default}
    return f"{program.command('finetune', ranks)} {flags.spell(config, chosen - _ONE_OFF_FLAGS)}"


def write_page(path: Path, **content: Any) -> None:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(content)
    files.write_text(path, page.encode(errors="replace").decode())


@dataclass(frozen=True)
class Report:
    run: RunDir
    command: str
    overview: dict[str, str]
    samples: dict[str, list[str]]  # A heading, and its text for each prompt.
    total_steps: int
    held_out_in_training: int

    def update(self, state: TrainState) -> None:
        if state.step < self.total_steps:
            latest = state.evaluations[-1] if state.evaluations and state.step else {}
            self._write(state, f"Step {state.step:,} of {self.total_steps:,}", latest, self.samples, [])

    def finish(
        self, state: TrainState, final: dict[str, Any], samples: dict[str, list[str]], worst: list[dict[str, str]]
    ) -> None:
        self._write(state, f"Finished at step {state.step:,}", final, self.samples | samples, worst)
        for finding in self._findings(state):
            if not finding.startswith("Held-out loss fell"):  # The results show that.
                console.notice(finding)

    def _findings(self, state: TrainState) -> list[str]:
        found = findings(state, self.run.history)
        if self.held_out_in_training:
            found.append(
                f"The training data also has {console.counted(self.held_out_in_training, 'held-out row')}, so the "
                "held-out scores are too good. Remove the duplicates."
            )
        return found

    def _write(
        self,
        state: TrainState,
        status: str,
        latest: dict[str, Any],
        samples: dict[str, list[str]],
        worst: list[dict[str, str]],
    ) -> None:
        if console.is_first_rank():
            write_page(
                self.run.folder() / runs.REPORT,
                name=self.run.path.name,
                status=f"{status}. {_QUOTES_DATA}",
                findings=self._findings(state),
                scores=[(name, before, scores(latest).get(name, "")) for name, before in scores(state.before).items()],
                curves=charts.of_a_run(self.run.history) if state.step else "",
                samples=[dict(zip(samples, texts, strict=True)) for texts in zip(*samples.values(), strict=True)],
                worst=worst,
                summary=self.overview,
                command=self.command,
            )


def findings(state: TrainState, history: list[dict[str, Any]]) -> list[str]:
    found, scored = [], [line for line in state.evaluations if line["eval_loss"] is not None]
    if len(scored) > 1:
        first, last, best = scored[0], scored[-1], min(scored, key=lambda line: line["eval_loss"])
        if last["eval_loss"] < first["eval_loss"]:
            found.append(f"Held-out loss fell from {first['eval_loss']:.3f} to {last['eval_loss']:.3f}.")
        else:
            found.append("Held-out loss is no lower than before training. Check the data and the learning rate.")
        if best is not first and last["eval_loss"] > max(best["eval_loss"] * 1.01, _LEARNT_LOSS):
            found.append(
                f"Held-out loss has risen since step {best['step']}, a sign of overfitting. "
                "Train for fewer steps, or use --load_best_model_at_end."
            )
        elif len(scored) > 2 and _LEARNT_LOSS < last["eval_loss"] < scored[-2]["eval_loss"] * 0.98:
            found.append("Held-out loss was still falling at the last evaluation, so more steps may help.")
    elif not state.evaluations:
        found.append("Nothing was held out, so this run cannot tell learning from memorizing.")
    losses = [line["loss"] for line in history if line.get("loss") is not None]
    if losses and (latest := statistics.median(losses[-5:])) > 2 * losses[0] + 1:
        found.append(f"The loss rose from {losses[0]:.3f} to {latest:.3f}: the model is ruined. Lower --learning_rate.")
    found += collapse_findings(history)
    if skipped := state.step - state.updates:
        found.append(f"Steps skipped for a gradient that was zero or not finite: {skipped}.")
    return found


def collapse_findings(history: list[dict[str, Any]]) -> list[str]:
    """A preference loss also falls when both answers become unlikely, as long as the rejected one does so faster."""
    held_out, trained = (charts.points(history, key) for key in ("eval_chosen_logprob", "chosen_logprob"))
    points, count = (held_out, 1) if held_out else (trained, min(5, len(trained) // 2))
    if not count:
        return []
    before, after = (statistics.mean(value for _, value in ends) for ends in (points[:count], points[-count:]))
    if before - after < min(_CERTAIN_COLLAPSE, max(_SMALLEST_COLLAPSE, -before / 2)):
        return []
    return [
        f"The chosen answers' likelihood collapsed, from a log-probability of {before:.2f} a token to {after:.2f}. "
        "Read the model's answers. Raise --sft_weight, lower --learning_rate, or train for fewer steps."
    ]
