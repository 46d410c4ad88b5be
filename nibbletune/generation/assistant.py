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
from nibbletune.sampling.sampler import Completion, Request, SamplingSettings, StopCheck


class Assistant:
    """A loaded model that answers with generate.py's options. With `compares`, its base answers too."""

    def __init__(self, policy: Policy, chat: ChatFormat, options: DecodingOptions, compares: bool) -> None:
        self.policy = policy
        self.options = options
        self.compares = compares
        self.detokenizer = text.Detokenizer(chat, text.stop_ids(chat, policy.model.source), options.stop)
        self._seeds = random.Random(options.seed)
        # These two count from the last report of the speed.
        self._completions: list[Completion] = []
        self._seconds = 0.0

    def answer(self, prompts: Sequence[Prompt], show: Callable[[str], None] | None = None) -> list[dict[str, Any]]:
        """A dict for each prompt, with `answer`, `finished`, and for --compare `base_answer`.

        `show` streams the answer of a lone prompt.
        """
        requests = [Request(prompt.ids, self.options.max_new_tokens, self._seeds.getrandbits(32)) for prompt in prompts]
        streamer = text.Streamer(self.detokenizer, show) if show else None
        results = self._sample(requests, streamer.stop_check if streamer else self.detokenizer.has_stop_string)
        if streamer:
            streamer.show_up_to(results[0]["answer"])
        if self.compares:
            with self.policy.adapter_off():
                base_results = self._sample(requests, self.detokenizer.has_stop_string)
            for result, base_result in zip(results, base_results, strict=True):
                result["base_answer"] = base_result["answer"]
        return results

    def report_speed(self) -> None:
        cut = sum(completion.finish_reason == "length" for completion in self._completions)
        if cut:
            console.notice(f"{console.counted(cut, 'answer')} hit the length limit; see --max_new_tokens.")
        tokens = sum(len(completion.ids) for completion in self._completions)
        console.say(f"{console.counted(tokens, 'token')} at {tokens / self._seconds:.1f} tokens/s")
        self._completions.clear()
        self._seconds = 0.0

    def _sample(self, requests: list[Request], stop_check: StopCheck) -> list[dict[str, Any]]:
        settings = SamplingSettings(
            self.detokenizer.stop_ids,
            stop_check,
            temperature=self.options.temperature,
            top_k=self.options.top_k,
            top_p=self.options.top_p,
            repetition_penalty=self.options.repetition_penalty,
        )
        started = time.perf_counter()
        completions = self.policy.sample(requests, settings)
        self._seconds += time.perf_counter() - started
        self._completions += completions
        return [
            {"answer": self.detokenizer.answer(request.ids, ids), "finished": finish_reason == "stop"}
            for request, (ids, finish_reason) in zip(requests, completions, strict=True)
        ]
