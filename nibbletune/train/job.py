"""Preparing a job. All that can be wrong with its options or its data is found here, before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path

from nibbletune.config.gpus import Machine
from nibbletune.config.options import SpeedOptions, TrainConfig
from nibbletune.data import summary as data_summary
from nibbletune.data.dataset import Data
from nibbletune.data.readers.snapshot import Snapshot
from nibbletune.data.steps import DatasetSteps
from nibbletune.distributed.planned import PlannedWorld
from nibbletune.distributed.world import World
from nibbletune.engine.base_cache import BaseWeightsCache
from nibbletune.engine.engine import Engine
from nibbletune.engine.loading import load_engine
from nibbletune.evaluate.benchmarks import Benchmarks, check_score_names
from nibbletune.io.errors import UsageError
from nibbletune.memory import advice
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.objectives.objective import Objective
from nibbletune.objectives.registry import objective_class, settle_objective
from nibbletune.pictures.gallery import Picture
from nibbletune.runs.record import RunRecord
from nibbletune.sampling.text import Detokenizer, stop_ids
from nibbletune.scoring.chosen import ChosenMetrics
from nibbletune.train import data_setup, model_setup, resolve, teacher_setup
from nibbletune.train.earlier import EarlierRun
from nibbletune.train.recording import new_record, require_ranks_agree


@dataclass(frozen=True)
class Job:
    """What training, evaluation and a dry run start from."""

    config: TrainConfig  # Final, with every default filled in.
    world: World
    model: AdaptedModel  # Empty, until `load_engine` fills it.
    initial_adapter: SavedAdapter | None  # That of --lora_weights.
    teacher: AdaptedModel | None  # Empty too.
    data: Data
    objective: Objective
    benchmarks: Benchmarks
    steps: DatasetSteps
    warmup_steps: int
    planner: Planner
    record: RunRecord  # As far as it is known without the weights.

    def record_with_base(self, every_byte: bool = False) -> RunRecord:
        """The record with what identifies the base's weights. Ask for `every_byte` once they have been loaded."""
        record = self.record.with_base(self.model.weights.identity(every_byte))
        if self.teacher:
            return replace(record, teacher_fingerprint=self.teacher.weights.identity().fingerprint)
        return record

    def load_engine(
        self, plan: MemoryPlan, saved_plan: MemoryPlan | None = None, base_cache: BaseWeightsCache | None = None
    ) -> Engine:
        """Read the weights, or take them from the cache. All ranks must have the same."""
        cached = base_cache.take_for(self.model.weights) if base_cache else {}
        require_ranks_agree(self.record_with_base(), self.world)  # A sample, to fail early.
        chat = self.data.chat
        engine = load_engine(
            self.config, self.planner, plan, saved_plan, self.initial_adapter, chat, cached, self._pictures_to_meet()
        )
        require_ranks_agree(self.record_with_base(every_byte=True), self.world)
        return engine

    def _pictures_to_meet(self) -> list[Picture]:
        """A short run meets only some of the data's."""
        steps = self.steps
        step_count = steps.total if self.config.training.do_train else 0
        if step_count >= steps.per_epoch or not self.data.pictures:
            return self.data.pictures
        keys = set(self.data.eval_set.picture_keys())
        for step in range(1, step_count + 1):
            keys.update(key for group in steps[step] for key in group.picture_keys())
        return [picture for picture in self.data.pictures if picture.key in keys]


def require_same_rows(jobs: dict[str, Job]) -> None:
    """For --compare. Their tokens may differ, since runs have their own bases and prompt formats."""
    held_out = set()
    asked = set()
    for job in jobs.values():
        eval_set = job.data.eval_set
        held_out.add((eval_set.caches[0].source.fingerprint(), frozenset(eval_set.column("row").tolist())))
        asked.add(frozenset(job.benchmarks.rows_asked))
    if len(held_out) > 1 or len(asked - {frozenset()}) > 1:
        raise UsageError(
            f"{' and '.join(jobs)} would be scored on different rows. Name data that none of them has trained on with "
            "--valid_path, in rows that all their contexts hold."
        )


def join_world(options: SpeedOptions) -> World:
    if options.plan_for:
        return PlannedWorld(Machine.named(options.plan_for), options.split_layers)
    return World(options.ddp_timeout, options.split_layers)


def prepare_job(requested: TrainConfig, world: World, snapshot: Snapshot | None = None) -> Job:
    """`requested` has the options as they were typed. A sweep's trials read their data from one `snapshot`."""
    # 1. Find the base, and the defaults that depend on it, on the first adapter, and on the run that is resumed.
    config = settle_objective(requested)
    objective_type = objective_class(config.objective.objective)
    metrics = ChosenMetrics.named(config.evaluation.val_metrics)
    lora_weights = config.adapter.lora_weights
    initial_adapter = SavedAdapter(lora_weights, config.hub) if lora_weights else None
    config = resolve.with_base_and_folder(config, initial_adapter)
    earlier = world.from_main(lambda: EarlierRun.find(config))
    source = model_setup.open_base(config, initial_adapter, earlier, world)
    config = resolve.with_defaults(config, source, objective_type, initial_adapter, earlier, world.devices)

    # 2. Build the model, with no weights. Tokenize the data, whose length and size settle the last defaults.
    conventions = data_setup.choose_conventions(config, initial_adapter, earlier, metrics.columns)
    chat = data_setup.load_chat_format(config, source, initial_adapter, earlier.day, conventions)
    model = model_setup.empty_model(config, source, initial_adapter, chat, earlier, world)
    teacher = teacher_setup.empty_teacher(config, model, chat, world) if objective_type.has_teacher else None
    workload = objective_type.workload(config)._replace(teacher=teacher)

    def plan_for(config: TrainConfig, data: Data) -> Planner:
        steps = objective_type.steps_over(data.train_set, config)
        return Planner(config, model, steps, world, workload._replace(pictures=data.pictures))

    config, data = data_setup.load_data_that_fits(config, chat, objective_type, conventions, snapshot, plan_for, world)
    data_setup.check_data(config, data, model.anatomy.vocab_size, initial_adapter)
    data_setup.check_pictures(config, data, has_teacher=teacher is not None)
    data_summary.warn(data, chat.settings.prompt_type, config.prompts)
    detokenizer = Detokenizer(data.chat, stop_ids(data.chat, source))
    objective = objective_type(config, data, detokenizer)
    if config.output.dump_examples and world.is_main:
        data.train_set.dump(Path(config.output.dump_examples).expanduser(), data.chat)

    # 3. Count the steps, and choose what the model will be asked.
    steps = objective_type.steps_over(data.train_set, config)
    warmup_steps = resolve.warmup_steps(config, steps.total)
    check_score_names(config.evaluation, objective)
    benchmarks = Benchmarks.of(config, data, steps, source, detokenizer, metrics, objective)

    # 4. Work out the memory that those need.
    evaluation = benchmarks.evaluation_size(data.eval_set, model, world, config.speed.fast)
    planner = Planner(config, model, steps, world, workload._replace(pictures=data.pictures, evaluation=evaluation))
    if teacher:
        teacher_setup.require_context(teacher, planner.longest)
    if config.training.do_train:
        advice.warn_of_idle_ranks(planner)

    # 5. Try the metrics and rewards on the data's own answers.
    world.from_main(lambda: benchmarks.try_out(metrics, objective, workload))

    record = new_record(config, model, initial_adapter, data, conventions, planner)
    require_ranks_agree(record, world)
    return Job(
        config,
        world,
        model,
        initial_adapter,
        teacher,
        data,
        objective,
        benchmarks,
        steps,
        warmup_steps,
        planner,
        record,
    )
