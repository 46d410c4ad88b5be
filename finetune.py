"""Fine-tune a language model with LoRA on a 4- or 8-bit base.

    python finetune.py --base_model HuggingFaceTB/SmolLM2-135M-Instruct --data_path data.jsonl
    torchrun --nproc_per_node 8 finetune.py --base_model MODEL --data_path data.jsonl --fsdp

--dry_run shows what would be trained. The same command resumes a run that was interrupted.
"""

import gc
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibbletune import bars, console
from nibbletune.cli import flags, keywords, libraries, preflight, program
from nibbletune.cli.other_tools.dialect import OtherTools
from nibbletune.errors import Diverged
from nibbletune.options import TrainConfig
from nibbletune.train.sweep import Sweep, is_done

if TYPE_CHECKING:
    from nibbletune.data.readers.snapshot import Snapshot
    from nibbletune.distributed.world import World
    from nibbletune.model.shelf import Shelf
    from nibbletune.upload import Upload

Results = dict[str, Any]


def _recipe(
    requested: TrainConfig,
    world: "World",
    upload: "Upload | None" = None,
    shelf: "Shelf | None" = None,
    snapshot: "Snapshot | None" = None,
) -> Results:
    """A sweep's trials hand the base on by the `shelf`, and read their data from the `snapshot`."""
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.data import summary as data_summary
    from nibbletune.evaluate import row_scores
    from nibbletune.evaluate.evaluator import Evaluator
    from nibbletune.evaluate.mmlu import MMLU
    from nibbletune.evaluate.questions import Questions
    from nibbletune.evaluate.report import Report, command_line
    from nibbletune.model import memory, sampler
    from nibbletune.model.adapter_files import SavedAdapter
    from nibbletune.model.fast import selfcheck
    from nibbletune.model.probe import Probe
    from nibbletune.train import advice, forecast, setup, summary
    from nibbletune.train.cadence import Cadence
    from nibbletune.train.checkpoints import TrainState
    from nibbletune.train.earlier import EarlierRun
    from nibbletune.train.loop import Trainer
    from nibbletune.train.progress import Progress
    from nibbletune.train.resolve import locate, resolve, warmup_steps
    from nibbletune.train.run_dir import new_record, open_run
    from nibbletune.train.scorer import Scorer
    from nibbletune.upload import Content

    # 1. Resolve the options and read the data. All that can be wrong with them is found before any weight is read.
    start = SavedAdapter(name, requested.hub) if (name := requested.adapter.lora_weights) else None
    config = locate(requested, start)
    earlier = world.from_main(lambda: EarlierRun.find(config.output) if config.training.do_train else EarlierRun())
    source = setup.open_base(config, start, earlier, world)
    config = resolve(config, source, start, earlier, world.devices)
    conventions = setup.choose_conventions(config, start, earlier)
    default_chat = setup.load_chat_format(config, source, start, earlier, conventions)
    model = setup.empty_model(config, source, start, default_chat, earlier, world)
    config, data = setup.load_data_that_fits(config, default_chat, conventions, snapshot, model, world)
    setup.check_data(config, data, model.anatomy.vocab_size, is_trial=shelf is not None)
    setup.warn_if_other_rows(config, data, start)
    data_summary.warn(data, default_chat.settings.prompt_type, config.prompts)
    objective = setup.make_objective(config, data)  # It computes the loss.
    has_reference = bool(objective.references)
    questions = Questions(data.eval_set, config.evaluation.val_metrics, data.chat, sampler.stop_ids(data.chat, source))
    mmlu = None
    if config.evaluation.do_mmlu_eval:
        mmlu = MMLU(config.evaluation, config.hub, data.chat.tokenizer, source.context_length)
    if config.output.dump_examples and world.is_main:
        data.train_set.dump(Path(config.output.dump_examples).expanduser())

    # 2. Plan the steps and the memory.
    planner = setup.make_planner(config, model, data, objective, world)
    steps = planner.steps
    warmup = warmup_steps(config, steps.total)
    overview = summary.describe(config, model, data, steps, warmup, has_reference, world)
    if config.training.do_train:
        advice.warn_of_idle_ranks(planner)
    if config.output.dry_run:
        plan = planner.choose()
        console.result(console.table(overview | advice.describe(planner, plan) | forecast.describe(planner, plan)))
        console.result(data_summary.long(data))
        advice.refuse_if_too_large(planner, plan)
        return {}

    record = new_record(config, model, start, data, conventions, world.size)
    if shelf and world.from_main(lambda: is_done(config, record)):
        console.say("This trial has finished earlier.")
        return {}
    wants_folder = config.training.do_train or "output_dir" in config.given
    may_differ = earlier.may_have_had_other_tokens(data, config.as_dict())
    with (
        open_run(config.output, record, wants_folder, may_differ, steps.total, world) as run,
        memory.tuned_allocator(planner.largest_kept),
    ):
        # 3. Load the weights. The self-check decides what runs, and so has the last word on the plan.
        saved_plan = run.resumed.state.plan if run.resumed else None
        plan = planner.choose(saved_plan)
        console.say(console.table(overview | advice.describe(planner, plan)))
        advice.refuse_if_too_large(planner, plan, judges_device=config.training.do_train and not run.resumed)
        if upload:
            world.from_main(lambda: upload.claim(Content.ADAPTER))
        if shelf:
            shelf.offer_to(model.weights)
        run.note(**model.weights.identity())
        sharding = planner.sharding(plan)
        policy = setup.load_policy(config, model, start, plan, sharding, shelf.take() if shelf else {}, world)
        run.note(**model.weights.identity(every_byte=True))
        if config.speed.fast:
            checked, parts = planner.in_self_check(plan), planner.parts_for(plan)
            selfcheck.choose_parts(policy, checked, data.chat.tokenizer, world.any, sharding.recover, parts)
        console.say(console.table({"fast path": str(policy.fast_path)}))
        announced, plan = plan, planner.revise(plan, policy.fast_path.parts, saved_plan)
        if plan != announced:
            console.say(console.table(advice.describe(planner, plan)))
        policy.follow(plan)
        state = replace(run.resumed.state, plan=plan) if run.resumed else TrainState(plan, warmup)
        scorer = Scorer(policy, sharding, world, state, config.speed.micro_batch_size)
        evaluator = Evaluator(scorer, objective, data, mmlu, questions, config.prompts.cutoff_len)
        if not config.training.do_train:
            scores = evaluator.evaluate()
            summary.show_scores(scores)
            run.finish_untrained(scores)
            row_scores.write(config.evaluation.score_rows, evaluator.row_scores(0), data.eval_set)
            return scores

        # 4. Train.
        run.note(
            fast_path=sorted(policy.fast_path.parts),
            plan=asdict(plan),
            estimated_memory_bytes=planner.estimate(plan),
        )
        run.begin(data, config.hub)
        # Even in a resumed run, the policy is still as training began.
        samples = evaluator.samples("Before" if start else "Before (the base)")
        if has_reference:
            policy.freeze_reference()
        command, cadence = command_line(config, world.size), Cadence(config.evaluation, config.output, steps)
        report = Report(
            run, command, overview | advice.describe(planner, plan), samples, steps.total, data.held_out_in_training()
        )
        with Progress(config.output, "logging_steps" in config.given, run, steps.total, world) as progress:
            trainer = Trainer(
                config.training,
                policy,
                objective,
                scorer,
                steps,
                cadence,
                state,
                planner,
                sharding,
                run,
                progress,
                world,
            )
            trainer.train(evaluator.evaluate, report.update)

        # 5. Save the adapter with a record of its outputs, which the export is measured against.
        final = trainer.choose_adapter() | evaluator.benchmarks()
        samples = evaluator.samples("After") if samples else {}
        by_row = evaluator.row_scores(final.get("best_step", state.step))
        with policy.stock(), bars.phase("Saving the adapter"):
            run.save_adapter(model, Probe.take(model, data.chat, world.device))
        report.finish(state, final, samples, evaluator.worst_rows(by_row))
        results = summary.results(state, final, world)
        run.finish(results)
        summary.show_results(run.path, model, results, state.before, final, is_trial=shelf is not None)
        row_scores.write(config.evaluation.score_rows, by_row, data.eval_set)
        if shelf:
            shelf.held = model.frozen()
        return results | {"output_dir": str(run.path)}


def _one_run(config: TrainConfig) -> Results:
    from nibbletune.train import setup
    from nibbletune.upload import Upload

    with setup.join_world(config.speed) as world:
        upload = world.from_main(lambda: Upload(config.upload)) if config.upload.push_to_hub else None
        results = _recipe(config, world, upload)
    if upload and results and world.is_main:  # The other ranks have left, so none waits for it.
        upload.push(Path(results["output_dir"]), program.command("export_hf_checkpoint"))
    return results


def _every_trial(config: TrainConfig, sweep: Sweep) -> Results:
    from nibbletune.data.readers.snapshot import temporary_snapshot
    from nibbletune.evaluate import report, sweep_report
    from nibbletune.model import memory
    from nibbletune.model.shelf import Shelf
    from nibbletune.train import setup

    with setup.join_world(config.speed) as world, temporary_snapshot(config.hub.cache_dir) as snapshot:
        if config.output.dry_run:
            console.result(f"The sweep has {len(sweep.trials)} trials. This is the first, {sweep.trials[0].label}:")
            return _recipe(sweep.trials[0].config, world, shelf=Shelf())
        world.from_main(sweep.check_folders)
        shelf = Shelf()
        for number, trial in enumerate(sweep.trials, 1):
            console.say(f"\nTrial {number} of {len(sweep.trials)}: {trial.label}")
            try:
                _recipe(trial.config, world, shelf=shelf, snapshot=snapshot)
            except Diverged as failure:
                console.notice(f"{failure} The sweep goes on.")
            memory.start_afresh(world.devices)
        return world.from_main(lambda: sweep_report.finish(sweep, report.command_line(config, world.size)))


def finetune(argv: Sequence[str] = (), **options: Any) -> Results:
    """Train with these flags or keywords, as in `finetune(base_model=NAME, data_path=rows, num_epochs=1)`.

    Data may be a path, a list of rows or a `datasets.Dataset`. Returns the `results` of run.json, with `output_dir`.
    Bad input raises `utils.UsageError`.
    """
    with program.environment_restored():
        config = flags.parse(
            TrainConfig, argv, __doc__, OtherTools(), keywords.with_rows_as_files(options), preflight.find_conflicts
        )
        sweep = Sweep(config) if config.training.sweep else None
        config = config if sweep else preflight.check_training(config)
        with libraries.prepared(config.hub.verbose):
            results = _every_trial(config, sweep) if sweep else _one_run(config)
    if options:
        gc.collect()  # The model is in cycles of references, and a notebook's next cell needs its memory.
    return results


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(finetune, argv)


if __name__ == "__main__":
    sys.exit(main())
