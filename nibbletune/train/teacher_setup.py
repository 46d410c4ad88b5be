"""The model of --teacher, checked against the student. No weight is read here."""

from dataclasses import replace
from typing import Any

from nibbletune import runs
from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.distributed.world import World
from nibbletune.formats.precision import Precision
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.model.adapted import AdaptedModel


def empty_teacher(config: TrainConfig, student: AdaptedModel, chat: ChatFormat, world: World) -> AdaptedModel:
    """On the meta device. It computes in the student's type, and reads the student's tokens."""
    options = config.objective
    source = _open(str(options.teacher), config, world)
    tokenizer = load_tokenizer(source.repository)
    _require_same_vocabulary(source.name, tokenizer, chat.tokenizer)
    if chat.settings.prompt_type != "chat" and tokenizer.chat_template:
        console.notice(
            f"the teacher reads the student's prompts, which are laid out as {chat.settings.prompt_type}, and not by "
            f"its own template. --tokenizer {source.name} --prompt_type chat would suit it."
        )

    bits: int = options.teacher_bits
    if source.quantization:
        if "teacher_bits" in config.given and bits != source.quantization.bits:
            raise UsageError(f"--teacher_bits conflicts with a teacher stored in {source.quantization.bits} bits.")
        bits = source.quantization.bits
    precision = Precision(student.precision.dtype, bits, quantizes_experts=True)
    # The student may sample any row of its head, also one of the padding.
    return AdaptedModel(FrozenWeights(source, precision, vocab_size=student.anatomy.vocab_size), narrow_tables=True)


def require_context(teacher: AdaptedModel, longest_example: int) -> None:
    context = teacher.source.context_length
    if context and context < longest_example:
        raise UsageError(
            f"the teacher's context holds {context:,} tokens, and an example may have {longest_example:,}. "
            f"Set --cutoff_len {context}."
        )


def _open(name: str, config: TrainConfig, world: World) -> ModelSource:
    hub = replace(config.hub, revision=None)  # That is the student's.
    commit = world.from_main(lambda: open_repository(name, hub).commit)
    repository = open_repository(name, hub, commit)
    if not repository.file("config.json"):
        is_adapter = repository.file(runs.ADAPTER_CONFIG)
        fix = "It is an adapter: export it, and name the export" if is_adapter else "Name a model's folder"
        raise UsageError(f"--teacher {name} has no config.json. {fix}.")
    return ModelSource(repository)


def _require_same_vocabulary(name: str, of_teacher: Any, of_student: Any) -> None:
    teachers = of_teacher.get_vocab()
    students = of_student.get_vocab()
    differing = sorted(teachers.items() ^ students.items(), key=lambda item: item[::-1])
    if differing:
        token, _ = differing[0]
        ids = [
            f"is {vocabulary[token]}" if token in vocabulary else "is missing" for vocabulary in (teachers, students)
        ]
        raise UsageError(
            f"--teacher {name} has another vocabulary than the student, so their distributions do not compare: "
            f"{len(teachers):,} tokens against {len(students):,}, and {token!r} {ids[0]} in the one and {ids[1]} in "
            "the other. Choose a teacher of the student's family, or train on its answers from generate.py."
        )
