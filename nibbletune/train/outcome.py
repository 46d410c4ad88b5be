"""The two ends of a run: what the model was like before, and the verified adapter with its results after."""

import shlex
from typing import Any

from nibbletune import console, program, runs
from nibbletune.errors import Failure
from nibbletune.model import adapter_files, adapters
from nibbletune.model.probe import Probe
from nibbletune.train import checkpoints, memory
from nibbletune.train.evaluation import Evaluator
from nibbletune.train.folder import RunFolder
from nibbletune.train.loop import Trainer
from nibbletune.train.progress import figure, scores
from nibbletune.train.report import findings


def samples_before(evaluator: Evaluator) -> dict[str, list[str]]:
    prompts, job = evaluator.sample_prompts(), evaluator.job
    if len(evaluator.held_out) and not prompts:
        console.notice("the report has no sample answers: no rank can hold the whole model, which each token needs.")
    with job.lazy.peft.disable_adapter():
        answers = evaluator.sample_answers()
    return {
        "Prompt": [_ending(job.tokenizer.decode(prompt.ids)) for prompt in prompts],
        "Reference": [evaluator.decoder.text(prompt.reference) for prompt in prompts],
        "Before (the base)": answers,
    }


def finish(trainer: Trainer) -> None:
    job, run, state, evaluator = trainer.job, trainer.run, trainer.state, trainer.evaluator
    after = state.evaluations[-1] if state.evaluations else {}
    results: dict[str, Any] = {"steps": state.step}
    if job.options.load_best_model_at_end and (best := state.best()):
        if best["step"] != state.step:
            homes = [run.path, *([run.resumed.path.parent] if run.resumed else [])]
            paths = [home / f"checkpoint-{best['step']}" for home in homes]
            tensors = job.world.from_main(
                lambda: checkpoints.load(next(filter(lambda p: p.exists(), paths), paths[0])).adapter
            )
            adapter_files.assign(job.lazy, tensors)
        console.notice(f"the adapter is that of step {best['step']}, which had the lowest held-out loss.")
        after, results["best_step"] = best, best["step"]
    if not any(parameter.any() for key, parameter in adapters.parameters(job.lazy.model).items() if "lora_B" in key):
        raise Failure("training left the adapter at zero, so it changes nothing. Raise --learning_rate.")

    after = after | evaluator.benchmarks()
    trainer.report.samples["After"] = evaluator.sample_answers()
    with evaluator.scorer.stock() as model:
        probe = Probe.take(model, job.lazy.peft, job.encoder, job.world.device, job.base.context_length)
    if not probe.trained.isfinite().all():
        raise Failure("the last update left the model's output not finite. Lower --learning_rate, or use a checkpoint.")
    before = state.history[0] if state.history[0]["step"] == 0 else {}
    results |= {
        "tokens_per_second": state.timed_tokens / state.timed_seconds if state.timed_seconds else None,
        "peak_memory_bytes": max(job.world.gather(memory.peak(job.world.devices))),
        "eval_loss_before": None,
        "eval_loss": None,
        **{f"{name}_before": value for name, value in before.items() if name != "step"},
        **{name: value for name, value in after.items() if name != "step"},
    }
    if job.world.is_main:
        adapter_files.save(job.lazy, run.path)
        probe.save(run.path / runs.PROBE)
        trainer.report.write(state, final=after)
        run.finish(results)
        if trainer.save_every == 0:  # None was asked for. It only insured the run until now.
            checkpoints.discard(run.path, state.step)
        _summarize(run, results, before, after, findings(state))


def evaluate_only(evaluator: Evaluator, run: RunFolder) -> None:
    results = evaluator.held_out_loss() | evaluator.benchmarks()
    console.result(console.table({name: figure(value) for name, value in scores(results).items()}))
    if "mmlu_by_subject" in results:
        console.result(
            "\n".join(f"  {subject:<40} {share:.3f}" for subject, share in results["mmlu_by_subject"].items())
        )
    if "output_dir" in run.options.given and run.world.is_main:
        runs.clear(run.path)
        run.log({"step": 0} | results)
        run.finish({"steps": 0} | results, status="evaluated")


def _summarize(
    run: RunFolder, results: dict[str, Any], before: dict[str, Any], after: dict[str, Any], found: list[str]
) -> None:
    speed = f" at {results['tokens_per_second']:,.0f} tokens/s" if results["tokens_per_second"] else ""
    peak = console.size(results["peak_memory_bytes"])
    rows = {"done": f"{console.counted(results['steps'], 'step')}{speed}, peak memory {peak}"}
    earlier = scores(before)
    for name, value in scores(after).items():
        rows[name] = f"{figure(earlier[name])} -> {figure(value)}" if name in earlier else figure(value)
    folder = shlex.quote(str(run.path))
    rows |= {
        "adapter": str(run.path),
        "report": str(run.path / runs.REPORT),
        "try it": f"{program.command('generate')} --lora_weights {folder}",
        "export it": f"{program.command('export_hf_checkpoint')} --lora_weights {folder}",
    }
    for finding in found:
        if not finding.startswith("Held-out loss fell"):
            console.notice(finding)
    console.result(console.table(rows))


def _ending(text: str, length: int = 400) -> str:
    return text if len(text) <= length else f"(...) {text[-length:]}"
