"""Prompts in, answers out, with a count of what they cost."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from nibbletune.config.options import DecodingOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.engine.policy import Policy
from nibbletune.generation.prompts import Prompt
from nibbletune.io import console
from nibbletune.sampling import text
from nibbletune.sampling.requests import Capacity, Completion, Request, SamplingSettings, StopCheck

Result = dict[str, Any]  # A line of the output.

_COMPARED_BATCHES = 8  # The base answers so many, and then the adapter does.


class Assistant:
    """A loaded model that answers with generate.py's options. With `compares`, its base answers too."""

    def __init__(
        self, policy: Policy, chat: ChatFormat, options: DecodingOptions, capacity: Capacity, compares: bool
    ) -> None:
        self.policy = policy
        self.options = options
        self.capacity = capacity
        self.compares = compares
        self.detokenizer = text.Detokenizer(chat, text.stop_ids(chat, policy.model.source), options.stop)
        self._seeds = random.Random(options.seed)
        # These count from the last report of the speed.
        self._tokens = 0
        self._cut_answers = 0
        self._seconds = 0.0

    def answer(self, prompt: Prompt, show: Callable[[str], None] | None = None) -> Result:
        """`show` streams the answer."""
        results: list[Result] = []
        if not show:
            self.answer_all([prompt], results.append)
            return results[0]
        streamer = text.Streamer(self.detokenizer, show)
        self._sample([prompt], self._requests([prompt]), results.append, streamer.stop_check)
        streamer.show_up_to(results[0]["answer"])
        return results[0]

    def answer_all(self, prompts: Sequence[Prompt], take: Callable[[Result], None], first: int = 0) -> None:
        """Give `take` the result of each prompt from the `first` on, in their order, as soon as it is ready."""
        requests = self._requests(prompts)
        if not self.compares:
            self._sample(prompts[first:], requests[first:], take)
            return
        size = _COMPARED_BATCHES * self.capacity.rows
        for start in range(first, len(prompts), size):
            self._compare(prompts[start : start + size], requests[start : start + size], take)

    def report_speed(self) -> None:
        if self._cut_answers:
            cut = console.counted(self._cut_answers, "answer")
            console.notice(f"{cut} hit the length limit; see --max_new_tokens.")
        if self._tokens:
            console.say(f"{console.counted(self._tokens, 'token')} at {self._tokens / self._seconds:.1f} tokens/s")
        self._tokens = 0
        self._cut_answers = 0
        self._seconds = 0.0

    def _requests(self, prompts: Sequence[Prompt]) -> list[Request]:
        return [Request(prompt.ids, self.options.max_new_tokens, self._seeds.getrandbits(32)) for prompt in prompts]

    def _compare(self, prompts: Sequence[Prompt], requests: list[Request], take: Callable[[Result], None]) -> None:
        of_the_base: list[Result] = []
        with self.policy.adapter_off():
            self._sample(prompts, requests, of_the_base.append)
        self._sample(prompts, requests, lambda result: take(result | {"base_answer": of_the_base.pop(0)["answer"]}))

    def _sample(
        self,
        prompts: Sequence[Prompt],
        requests: list[Request],
        take: Callable[[Result], None],
        stop_check: StopCheck | None = None,
    ) -> None:
        ready: dict[int, Completion] = {}  # Those that wait for an earlier one.
        taken = 0

        def take_in_order(index: int, completion: Completion) -> None:
            nonlocal taken
            self._tokens += len(completion.ids)
            self._cut_answers += completion.finish_reason == "length"
            ready[index] = completion
            while taken in ready:
                take(self._result(prompts[taken], ready.pop(taken)))
                taken += 1

        settings = SamplingSettings(
            self.detokenizer.stop_ids,
            stop_check or self.detokenizer.has_stop_string,
            temperature=self.options.temperature,
            top_k=self.options.top_k,
            top_p=self.options.top_p,
            repetition_penalty=self.options.repetition_penalty,
        )
        started = time.perf_counter()
        self.policy.sample(requests, settings, self.capacity, take_in_order)
        self._seconds += time.perf_counter() - started

    def _result(self, prompt: Prompt, completion: Completion) -> Result:
        result: Result = {
            "prompt": prompt.question,
            "answer": self.detokenizer.answer(prompt.ids, completion.ids),
            "finished": completion.finish_reason == "stop",
        }
        if prompt.pictures:
            result["images"] = list(prompt.pictures)
        if prompt.reference is not None:
            result["reference"] = prompt.reference
        return result
