"""The model's own completions of a step's prompts, for the objectives that train on those."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.steps import TrainerState
from nibbletune.engine.engine import Engine
from nibbletune.io.errors import Failure, UsageError
from nibbletune.memory.workload import Sampling
from nibbletune.sampling.requests import Request, SamplingSettings
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.scores import Answer

SAMPLING_FLAGS = ("num_generations", "max_completion_length", "top_p", "top_k")
_DEFAULT_LENGTH = 512


class Sample(NamedTuple):
    """One completion, as people see it."""

    prompt_ids: list[int]
    answer: Answer
    reward: float | None = None
    details: Mapping[str, Any] = {}  # For --dump_rollouts.


class Rollouts(NamedTuple):
    """Completions as arrays, which a checkpoint can hold. Each is (prompts, completions), or has tokens after those."""

    lengths: np.ndarray
    is_cut: np.ndarray
    ids: np.ndarray  # Like the next two, it is padded with zeros.
    logprobs: np.ndarray  # The sampler's own.
    entropies: np.ndarray

    def figures(self) -> dict[str, float]:
        return {
            "completion_length": float(self.lengths.mean()),
            "cut_share": float(self.is_cut.mean()),
            "entropy": float(self.entropies.sum() / self.lengths.sum()),
        }

    def completion(self, row: int, number: int) -> list[int]:
        return self.ids[row, number, : self.lengths[row, number]].tolist()

    def groups(self, rows: list[Group], is_trained: np.ndarray, **extras: np.ndarray) -> list[Group]:
        """A group for each row that has a completion to train. Each of the `extras` has a value for each completion."""
        groups = []
        for place, row in enumerate(rows):
            prompt = row.prompt().tolist()
            sequences = [
                TokenSequence.answering(
                    prompt,
                    self.completion(place, number),
                    sampled_logprobs=self.logprobs[place, number, : self.lengths[place, number]],
                    **{name: values[place, number] for name, values in extras.items()},
                )
                for number in np.flatnonzero(is_trained[place]).tolist()
            ]
            if sequences:
                groups.append(Group(*sequences, is_separable=True, index=row.index))
        return groups


class RolloutSampler:
    """Samples depend on the seed, the step, the row and their number in its group, and on nothing else."""

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        options = config.objective
        self.data = data
        self.detokenizer = detokenizer
        self.seed = config.training.seed
        self.sampling = sampling_of(config)
        self.settings = SamplingSettings(
            detokenizer.stop_ids,
            detokenizer.has_stop_string if detokenizer.stop_strings else None,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            measures_entropy=True,
        )

    def sample(self, rows: list[Group], step: int, engine: Engine) -> Rollouts:
        """All ranks share the work, and get all of it back."""
        requests = [request for row in rows for request in self._requests(row, step)]
        completions = engine.sample(requests, self.settings, "Sampling")
        if completions is None:
            raise Failure(
                "out of memory in sampling, even for one completion at a time. The steps so far are saved. "
                "Free some memory and resume, or start again with a smaller --max_completion_length."
            )
        shape = (len(rows), self.sampling.group_size)
        lengths = np.reshape([len(completion.ids) for completion in completions], shape)
        is_token = np.arange(lengths.max()) < lengths[:, :, None]

        def padded(values: list[Any], dtype: type) -> np.ndarray:
            array: np.ndarray = np.zeros(is_token.shape, dtype)
            array[is_token] = np.concatenate(values)
            return array

        return Rollouts(
            lengths=lengths,
            is_cut=np.reshape([completion.finish_reason == "length" for completion in completions], shape),
            ids=padded([completion.ids for completion in completions], np.int32),
            logprobs=padded([completion.logprobs for completion in completions], np.float32),
            entropies=padded([completion.entropies for completion in completions], np.float32),
        )

    def samples(self, rows: list[Group], rollouts: Rollouts, state: TrainerState) -> list[Sample]:
        """With their text, row by row."""
        samples = []
        for place, row in enumerate(rows):
            prompt = row.prompt().tolist()
            shown_prompt = self.data.chat.with_placeholders(prompt)
            case = self.detokenizer.case_of_prompt(self.data.origin_of(row))
            for number, is_cut in enumerate(rollouts.is_cut[place].tolist()):
                ids = rollouts.completion(place, number)
                samples.append(
                    Sample(shown_prompt, Answer(case, self.detokenizer.answer(prompt, ids), ids, is_cut, state))
                )
        return samples

    def _requests(self, row: Group, step: int) -> list[Request]:
        prompt = row.prompt().tolist()
        seeds = np.random.SeedSequence([self.seed, step, self.data.origin_of(row).row])
        room = self.sampling.room_after(len(prompt))
        return [Request(prompt, room, int(seed)) for seed in seeds.generate_state(self.sampling.group_size, np.uint64)]


def sampling_of(config: TrainConfig) -> Sampling:
    options = config.objective
    assert options.num_generations and options.max_completion_length, "`with_sampling_defaults` gives them"
    return Sampling(options.num_generations, options.max_completion_length, config.prompts.cutoff_len)


def with_sampling_defaults(config: TrainConfig, num_generations: int) -> TrainConfig:
    options = config.objective
    if config.prompts.train_on_inputs:
        raise UsageError("only sampled completions are trained, so --train_on_inputs conflicts. Leave it out.")
    return config.updated(
        num_generations=options.num_generations or num_generations,
        max_completion_length=options.max_completion_length or _DEFAULT_LENGTH,
    )
