"""Fine-tune a language model with LoRA on a 4- or 8-bit base.

    python finetune.py --base_model HuggingFaceTB/SmolLM2-135M-Instruct --data_path data.jsonl
    torchrun --nproc_per_node 8 finetune.py --base_model MODEL --data_path data.jsonl --fsdp

--dry_run shows what would be trained. The same command resumes a run that was interrupted.
"""

# Each recipe imports its own parts, so that --help and a mistyped flag do not wait for torch.
from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nibbletune.cli import keywords, libraries, preflight, program
from nibbletune.config import flags
from nibbletune.config.options import TrainConfig
from nibbletune.config.other_tools.translator import OtherTools
from nibbletune.io import console
from nibbletune.io.errors import Diverged
from nibbletune.train.compared_runs import ComparedRuns
from nibbletune.train.sweep import Sweep, Trial

if TYPE_CHECKING:
    from nibbletune.engine.base_cache import BaseWeightsCache
    from nibbletune.runs.upload import Upload
    from nibbletune.scoring.scores import Score
    from nibbletune.train.job import Job
    from nibbletune.train.run_dir import FinishedRun

Results = dict[str, Any]


def _train(job: Job, upload: Upload | None = None, base_cache: BaseWeightsCache | None = None) -> FinishedRun:
    """One run. `prepare_job`, in train/job.py, has resolved its options and tokenized its data."""
    from nibbletune.devices.allocator import tuned_allocator
    from nibbletune.evaluate.drift import Drift
    from nibbletune.evaluate.evaluator import Evaluator
    from nibbletune.memory.advice import refuse_if_too_large
    from nibbletune.report import summary
    from nibbletune.report.progress import Progress
    from nibbletune.report.rollout_dump import RolloutDump
    from nibbletune.report.run_report import Report
    from nibbletune.report.trackers import Trackers
    from nibbletune.runs.upload import Content
    from nibbletune.train.claim import claim_run_folder
    from nibbletune.train.loop import Trainer
    from nibbletune.train.run_dir import RunDir

    with claim_run_folder(job) as claim, tuned_allocator(job.planner.largest_reused_bytes):
        # 1. Plan the memory. This is the last moment at which a refusal costs nothing.
        plan = job.planner.choose(claim.saved_plan)
        summary.show_job(job, plan)
        refuse_if_too_large(job.planner, plan, checks_device=not claim.resumed)
        if upload:
            job.world.from_main(lambda: upload.claim(Content.ADAPTER))

        # 2. Load the model, and begin to write the run folder.
        engine = job.load_engine(plan, claim.saved_plan, base_cache)
        run = RunDir(claim, job, engine)
        evaluator = Evaluator(engine, job.objective, job.data.eval_set, job.benchmarks)

        with Trackers(job, run) as trackers:
            # 3. Ask the model as it starts, and train it.
            with evaluator.answering_at_once(step=0, with_scores=not run.resumed):
                drift = Drift(evaluator.answerer, job.benchmarks)
                report = Report(job, engine, run, evaluator, drift)
            with Progress(job, run) as progress:
                callbacks = (progress, trackers, report, RolloutDump(job, run))
                trained = Trainer(job, engine, run, evaluator, callbacks).train()

            # 4. Score the adapter.
            with evaluator.answering_at_once(trained.adapter_step):
                last_scores = evaluator.run_benchmarks(trained.adapter_step) | drift.measure()
                report.add_last_answers(trained.adapter_step)
            trackers.on_log({"step": trained.state.step} | last_scores)
            scores = trained.scores | last_scores

        # 5. Save it.
        run.save_adapter()
        report.finish(trained, scores)
        finished = run.finish(trained.state, scores, evaluator.row_scores(trained.adapter_step))
        if base_cache:
            base_cache.keep(engine)
        return finished


def _evaluate(job: Job, base_cache: BaseWeightsCache | None = None) -> tuple[Results, list[Score]]:
    """--do_train False: score the base, or the adapter in --lora_weights. Returns the answers' scores too."""
    from nibbletune.devices.allocator import tuned_allocator
    from nibbletune.evaluate.drift import Drift
    from nibbletune.evaluate.evaluator import Evaluator
    from nibbletune.evaluate.row_scores import write_row_scores
    from nibbletune.memory.advice import refuse_if_too_large
    from nibbletune.report import summary
    from nibbletune.train.claim import claim_run_folder
    from nibbletune.train.run_dir import save_evaluation

    with claim_run_folder(job) as claim, tuned_allocator(job.planner.largest_reused_bytes):
        plan = job.planner.choose()
        summary.show_job(job, plan)
        refuse_if_too_large(job.planner, plan, checks_device=False)

        engine = job.load_engine(plan, base_cache=base_cache)
        evaluator = Evaluator(engine, job.objective, job.data.eval_set, job.benchmarks)
        with engine.policy.adapter_off():
            drift = Drift(evaluator.answerer, job.benchmarks)
        scores = evaluator.held_out_loss(step=0) | evaluator.run_benchmarks(step=0) | drift.measure()
        if not job.config.evaluation.compare:
            summary.show_scores(scores)
        save_evaluation(claim, job, scores)
        write_row_scores(job.config.evaluation.score_rows, evaluator.row_scores(step=0), job.data.eval_set)
        if base_cache:
            base_cache.keep(engine)
        return scores, evaluator.examiner.scores(step=0)


def _dry_run(job: Job) -> Results:
    """--dry_run: show the data and the memory plan, and fail where a real run would."""
    from nibbletune.memory.advice import refuse_if_too_large
    from nibbletune.report import summary

    plan = job.planner.choose()
    summary.show_dry_run(job, plan)
    refuse_if_too_large(job.planner, plan)
    return {}


def _one_job(config: TrainConfig) -> Results:
    from nibbletune.evaluate.row_scores import write_row_scores
    from nibbletune.report import summary
    from nibbletune.runs.upload import Upload
    from nibbletune.train.job import join_world, prepare_job

    with join_world(config.speed) as world:
        upload = world.from_main(lambda: Upload(config.upload)) if config.upload.push_to_hub else None
        job = prepare_job(config, world)
        if config.output.dry_run:
            return _dry_run(job)
        if not config.training.do_train:
            scores, _ = _evaluate(job)
            return scores
        run = _train(job, upload)
        summary.show_run(job, run)
    try:
        write_row_scores(config.evaluation.score_rows, run.row_scores, job.data.eval_set)
    finally:
        if upload and world.is_main:  # The other ranks have left, so none waits for it.
            upload.push(run.folder, program.command("export_hf_checkpoint"))
    return run.results | {"output_dir": str(run.folder)}


def _sweep(sweep: Sweep) -> Results:
    """--sweep: a whole run for each trial, all on one copy of the data and of the base."""
    from nibbletune.data.readers.snapshot import temporary_snapshot
    from nibbletune.devices import allocator
    from nibbletune.engine.base_cache import BaseWeightsCache
    from nibbletune.objectives.registry import settle_objective
    from nibbletune.report import summary, sweep_report
    from nibbletune.train.data_setup import require_held_out
    from nibbletune.train.job import join_world, prepare_job

    def prepare(trial: Trial) -> Job:
        job = prepare_job(trial.config, world, snapshot)
        require_held_out(job.data, "--sweep")
        return job

    def train_unless_done(trial: Trial) -> None:
        job = prepare(trial)
        if world.from_main(lambda: trial.is_done(job.record)):
            console.say("This trial has finished earlier.")
        else:
            summary.show_trial(_train(job, base_cache=base_cache))

    sweep.check_trials(settle_objective)
    base_cache = BaseWeightsCache()
    with join_world(sweep.config.speed) as world, temporary_snapshot(sweep.config.hub.cache_dir) as snapshot:
        if sweep.config.output.dry_run:
            console.result(f"The sweep has {len(sweep.trials)} trials. This is the first, {sweep.trials[0].label}:")
            return _dry_run(prepare(sweep.trials[0]))
        world.from_main(sweep.check_folders)
        for number, trial in enumerate(sweep.trials, 1):
            console.say(f"\nTrial {number} of {len(sweep.trials)}: {trial.label}")
            try:
                train_unless_done(trial)
            except Diverged as failure:
                console.notice(f"{failure} The sweep goes on.")
            allocator.reset_between_runs(world.devices)
        return world.from_main(lambda: sweep_report.finish(sweep, world.size))


def _compare(compared: ComparedRuns) -> Results:
    """--compare: an evaluation of each run, once all of them are known to work and to have the same rows."""
    from nibbletune.devices import allocator
    from nibbletune.engine.base_cache import BaseWeightsCache
    from nibbletune.report import comparison_report
    from nibbletune.train.job import join_world, prepare_job, require_same_rows

    def score(name: str, job: Job) -> comparison_report.ScoredRun:
        console.say(f"\nScoring {name}")
        loss_basis = job.record.eval_fingerprint, job.config.objective, job.config.prompts.train_on_inputs
        reward_basis = job.config.objective.reward_funcs, job.config.objective.reward_weights
        return comparison_report.ScoredRun(name, *_evaluate(job, base_cache), loss_basis, reward_basis)

    base_cache = BaseWeightsCache()
    with join_world(compared.config.speed) as world, console.each_notice_once():
        jobs = {name: prepare_job(config, world) for name, config in compared.configs.items()}
        require_same_rows(jobs)
        scored = []
        for name in compared.configs:
            scored.append(score(name, jobs.pop(name)))  # A job holds its model's weights.
            allocator.reset_between_runs(world.devices)
        return world.from_main(lambda: comparison_report.finish(compared, scored, world.size))


def finetune(argv: Sequence[str] = (), **options: Any) -> Results:
    """Train with these flags or keywords, as in `finetune(base_model=NAME, data_path=rows, num_epochs=1)`.

    Data may be a path, a list of rows or a `datasets.Dataset`. Returns the `results` of run.json, with `output_dir`.
    Bad input raises `utils.UsageError`.
    """
    with program.environment_restored():
        as_flags = keywords.as_flags(options)
        config = flags.parse(
            TrainConfig, argv, program.as_started(__doc__), OtherTools(), as_flags, preflight.find_conflicts
        )
        if config.training.sweep:
            sweep = Sweep(config)
            with libraries.prepared(config.hub.verbose):
                results = _sweep(sweep)
        elif config.evaluation.compare:
            compared = ComparedRuns(config)
            with libraries.prepared(config.hub.verbose):
                results = _compare(compared)
        else:
            config = preflight.check_training(config)
            with libraries.prepared(config.hub.verbose):
                results = _one_job(config)
    if options:
        gc.collect()  # The model is in cycles of references, and a notebook's next cell needs its memory.
    return results


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(finetune, argv)


if __name__ == "__main__":
    sys.exit(main())
