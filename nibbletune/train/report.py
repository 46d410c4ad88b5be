"""report.html: one self-contained page on how a run is going."""

import io
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from nibbletune import files, flags, program, runs
from nibbletune.train.checkpoints import State
from nibbletune.train.folder import RunFolder
from nibbletune.train.progress import figure, scores

_PANELS = {
    "Loss": "loss",
    "Learning rate": "learning_rate",
    "Gradient norm": "grad_norm",
    "Tokens a second": "tokens_per_second",
}
_ONE_OFF_FLAGS = {"config", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "dump_examples"}


@dataclass
class Report:
    run: RunFolder
    summary: dict[str, str]
    total_steps: int
    samples: dict[str, list[str]] = field(default_factory=dict)  # A heading, and its text for each prompt.

    def write(self, state: State, final: dict[str, Any] | None = None) -> None:
        if not self.run.world.is_main:
            return
        options, evaluations = self.run.options, state.evaluations
        before = scores(evaluations[0]) if evaluations else {}
        after = scores(final or evaluations[-1]) if evaluations and state.step else {}
        ranks = self.run.world.size
        start = program.command("finetune")
        start = (
            f"torchrun --nproc_per_node={ranks} {start.replace('python ', '').replace('nibbletune-', '-m nibbletune.')}"
            if ranks > 1
            else start
        )
        source = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
        page = jinja2.Template(source, autoescape=True).render(
            name=self.run.path.name,
            status=f"Finished at step {state.step:,}"
            if final is not None
            else f"Step {state.step:,} of {self.total_steps:,}",
            findings=findings(state),
            scores=[
                (name, figure(value), figure(after[name]) if name in after else "") for name, value in before.items()
            ],
            curves=_curves(state) if state.step else "",
            samples=[dict(zip(self.samples, texts, strict=True)) for texts in zip(*self.samples.values(), strict=True)],
            summary=self.summary,
            command=f"{start} {flags.spell(options, options.given - _ONE_OFF_FLAGS)}",
        )
        files.write_text(self.run.path / runs.REPORT, page.encode(errors="replace").decode())


def findings(state: State) -> list[str]:
    found, scored = [], [line for line in state.evaluations if line["eval_loss"] is not None]
    if len(scored) > 1:
        first, last, best = scored[0], scored[-1], min(scored, key=lambda line: line["eval_loss"])
        if last["eval_loss"] < first["eval_loss"]:
            found.append(f"Held-out loss fell from {first['eval_loss']:.3f} to {last['eval_loss']:.3f}.")
        else:
            found.append("Held-out loss is no lower than before training. Check the data and the learning rate.")
        if best is not first and last["eval_loss"] > best["eval_loss"] * 1.01:
            found.append(
                f"Held-out loss has risen since step {best['step']}, a sign of overfitting. "
                "Train for fewer steps, or use --load_best_model_at_end."
            )
        elif len(scored) > 2 and last["eval_loss"] < scored[-2]["eval_loss"] * 0.98:
            found.append("Held-out loss was still falling at the last evaluation, so more steps may help.")
    elif not state.evaluations:
        found.append("Nothing was held out, so this run cannot tell learning from memorizing.")
    if skipped := state.step - state.updates:
        found.append(f"Steps skipped because the loss or the gradient was not finite: {skipped}.")
    return found


def _curves(state: State) -> str:
    chart = Figure(figsize=(10, 5.2))
    chart.subplots_adjust(0.07, 0.09, 0.99, 0.94, wspace=0.2, hspace=0.35)
    for axes, (title, key) in zip(chart.subplots(2, 2, sharex=True).flat, _PANELS.items(), strict=True):
        series = [(key, "training", "-"), *([("eval_loss", "held-out", "o-")] if key == "loss" else [])]
        for name, label, style in series:
            if points := [(line["step"], line[name]) for line in state.history if line.get(name) is not None]:
                axes.plot(
                    *zip(*points, strict=True),
                    style if len(points) > 1 else "o",
                    label=label,
                    linewidth=1.2,
                    markersize=4,
                )
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
        axes.set_title(title, loc="left", y=1, fontsize=11)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    chart.supxlabel("step", fontsize=10)
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        chart.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
