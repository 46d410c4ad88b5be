"""Fine-tune a language model with LoRA on a 4- or 8-bit base.

    python finetune.py --base_model HuggingFaceTB/SmolLM2-135M-Instruct --data_path data.jsonl
    torchrun --nproc_per_node 8 finetune.py --base_model MODEL --data_path data.jsonl --fsdp

--dry_run shows what would be trained. The same command resumes a run that was interrupted.
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from nibbletune import aliases, console, flags, program
from nibbletune.options import TrainOptions
from nibbletune.train import preflight


def finetune(argv: Sequence[str]) -> None:
    options = flags.parse(TrainOptions, argv, __doc__, aliases.ALIASES, aliases.translate, aliases.BATCH_FLAGS)
    preflight.check(options)
    program.prepare_libraries(options)
    # Imported only now, so that --help and a mistyped flag do not wait for torch.
    from nibbletune.data import summary
    from nibbletune.train import memory, outcome
    from nibbletune.train.checkpoints import State
    from nibbletune.train.description import describe
    from nibbletune.train.evaluation import Evaluator
    from nibbletune.train.folder import RunFolder
    from nibbletune.train.job import Job
    from nibbletune.train.loop import Trainer
    from nibbletune.train.mmlu import Questions
    from nibbletune.train.plan import Plan, Planner
    from nibbletune.train.report import Report
    from nibbletune.train.world import World

    with World(options) as world:
        # Everything that can be wrong with the input is found here, before any weight is read.
        job = Job(options, world)
        questions = Questions(options, job.tokenizer, job.base.context_length) if options.do_mmlu_eval else None
        if options.dump_examples and world.is_main:
            job.data.train.dump(Path(options.dump_examples).expanduser())
        planner = Planner(job.lazy, job.steps, options, world)
        plan = planner.choose()
        if options.do_train:
            planner.warn_of_idle_ranks()
        if options.dry_run:
            console.result(console.table(describe(job) | planner.describe(plan)))
            console.result(summary.long(job.data, job.encoder))
            planner.refuse_if_too_large(plan)
            return

        with RunFolder(options, world) as run:
            run.agree(**job.facts())
            if options.do_train or "output_dir" in options.given:
                run.claim(job.steps.total)
            if run.resumed:
                plan = planner.resume(Plan(**run.resumed.state.plan))
            console.say(console.table(describe(job) | planner.describe(plan)))
            if options.do_train and not run.resumed:
                planner.refuse_if_too_large(plan)

            run.agree(base_fingerprint=job.lazy.weights.fingerprint())
            memory.tune_allocator(planner.keeps_freed_memory)
            scorer = job.load(planner, plan)
            if not run.resumed:
                plan = planner.adapt_to(scorer, plan)
            evaluator = Evaluator(job, scorer, questions, plan.token_budget)
            if not options.do_train:
                outcome.evaluate_only(evaluator, run)
                return

            state = run.resumed.state if run.resumed else State({}, job.warmup_steps)
            state.plan = asdict(plan)
            run.record |= {
                "fast_path": sorted(scorer.parts),
                "plan": state.plan,
                "estimated_memory_bytes": planner.estimate(plan),
            }
            run.begin(job.tokenizer_to_save(), state.history)
            report = Report(
                run, describe(job) | planner.describe(plan), job.steps.total, outcome.samples_before(evaluator)
            )
            trainer = Trainer(job, run, planner, state, evaluator, report)
            trainer.train()
            outcome.finish(trainer)


def main(argv: Sequence[str] | None = None) -> int:
    return program.run(lambda: finetune(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
