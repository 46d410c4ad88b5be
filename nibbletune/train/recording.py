"""A new job's record, which all its ranks must agree on."""

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.notes import Note
from nibbletune.distributed.world import World
from nibbletune.formats.precision import dtype_name
from nibbletune.io import files
from nibbletune.io.errors import UsageError
from nibbletune.memory.planner import Planner
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.runs import comparison
from nibbletune.runs.record import Conventions, RunRecord, installed_versions

# Nodes may keep the model and the data in different places. Fingerprints compare those.
_OWN_TO_A_NODE = {
    *("config", "cache_dir", "local_files_only", "verbose", "max_memory"),
    *("base_model", "tokenizer", "lora_weights", "data_path", "valid_path", "data_mix_in_path", "chat_template"),
    *("teacher", "output_dir", "run_id", "resume_from_checkpoint", "dump_examples", "dump_rollouts", "score_rows"),
}


def new_record(
    config: TrainConfig,
    model: AdaptedModel,
    initial_adapter: SavedAdapter | None,
    data: Data,
    conventions: Conventions,
    planner: Planner,
) -> RunRecord:
    """run.json, as far as it is known before any weight is read."""
    prompts = data.chat.settings
    thinking_rows = data.thinking_rows()
    reasoning_rows = data.rows_with(Note.REASONING)
    picture_rows = int((data.train_set.column("picture_tokens") > 0).sum())
    if initial_adapter and initial_adapter.record:
        picture_rows += initial_adapter.record.picture_rows
        thinking_rows += initial_adapter.record.thinking_rows
        reasoning_rows += initial_adapter.record.reasoning_rows
    elif initial_adapter:  # Another tool's adapter may have learnt to think.
        thinking_rows += 1
    return RunRecord(
        status="unfinished",
        options=config.as_dict() | {"system_prompt": prompts.system_prompt},
        conventions=conventions,
        versions=installed_versions(),
        world_size=planner.world.size,
        prompt_type=prompts.prompt_type,
        template_variables=prompts.variables,
        template_date=prompts.day,
        added_tokens=prompts.added_tokens,
        compute_dtype=dtype_name(model.precision.dtype),
        quantizes_experts=model.precision.quantizes_experts,
        auto_class=model.source.auto_class(),
        base_is_gguf=bool(model.source.gguf_parts),
        base_revision=model.source.repository.commit,
        start_fingerprint=files.checksum(initial_adapter.weights_path) if initial_adapter else None,
        data_fingerprint=data.fingerprint(),
        eval_fingerprint=data.eval_set.fingerprint(),
        training_examples=len(data.train_set),
        longest_example=planner.longest,
        answer_tokens=data.answer_tokens(),
        thinking_rows=thinking_rows,
        reasoning_rows=reasoning_rows,
        picture_rows=picture_rows,
        stop_token_ids=tuple(data.chat.stop_ids()),
        bos=data.chat.bos,
    )


def require_ranks_agree(record: RunRecord, world: World) -> None:
    first, *others = world.all_gather(record)
    shared_options = [name for name in TrainConfig.declared() if name not in _OWN_TO_A_NODE]
    for rank, other in enumerate(others, 1):
        found = comparison.differences(first, other, shared_options)
        if found:
            raise UsageError(f"rank {rank} differs from rank 0 in {', '.join(found)}. Give every node the same.")
