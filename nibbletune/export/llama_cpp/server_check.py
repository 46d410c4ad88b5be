"""Asking llama.cpp itself: does it prompt a GGUF file with the trained ids, and does it answer as the model does?"""

import datetime
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nibbletune.data import requests
from nibbletune.data.messages import Message
from nibbletune.data.packing import common_prefix
from nibbletune.data.requests import Request
from nibbletune.devices import allocator
from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp.picture_check import PictureCheck
from nibbletune.export.llama_cpp.server import PROGRAM, Server, ServerError, serving
from nibbletune.export.scorer import Scorer
from nibbletune.export.server_files import Checks, FileEntry
from nibbletune.export.streaming import StreamedModel
from nibbletune.export.verify import NOTHING_EXPORTED
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.model.adapter_files import SavedAdapter

_MOST_ANSWERS = 3
_ANSWER_TOKENS = 32
_MOST_PROMPT_TOKENS = 1024  # Of all answered prompts together, since the merged model reads them too.
_GREEDY: dict[str, Any] = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True}
_MOST_SECONDS = 90  # For the held-out prompts. Some builds use none of a CPU's vector instructions.
_SECONDS_TO_JUDGE_BY = 10
_SHOWN_TOKENS = 4  # On each side of a difference.
_QUESTION = {"role": "user", "content": "Why does ice float on water?"}
_FOLLOW_UP = [{"role": "assistant", "content": "It is less dense."}, {"role": "user", "content": "By 9%, isn't it?"}]
_ONE_TURN = Request([_QUESTION])
_SEVERAL_TURNS = Request([_QUESTION, *_FOLLOW_UP])


class Answer(NamedTuple):
    """A prompt, and llama.cpp's greedy answer to it."""

    prompt: tuple[int, ...]
    ids: tuple[int, ...]  # Empty if the server gave an error.


class ServerCheck:
    """Serves GGUF files, and asks each some of the run's own prompts and some built-in ones."""

    def __init__(self, job: ExportJob) -> None:
        self.chat = job.chat
        run = job.adapter.record
        self.template_defaults = dict(job.chat.settings.variables)  # The template has them, so no client sends them.
        if not (run and run.never_thinks):
            self.template_defaults.pop("enable_thinking", None)  # llama-server turns it on unasked.
        self.requests = _requests(job)
        self.requests_to_answer = _first_few(self.requests, job.source.context_length)

    @staticmethod
    def is_possible() -> bool:
        if shutil.which(PROGRAM):
            return True
        console.notice(f"{PROGRAM} is not on PATH, so llama.cpp is not asked how it prompts and answers.")
        return False

    def figures(
        self,
        parts: list[Path],
        flags: list[str],
        expected: StreamedModel,
        checks: Checks,
        picture: PictureCheck | None = None,
    ) -> FileEntry:
        """Serve a file, and fail on any difference in ids. It counts `expected`'s answers, and scores others."""
        path = parts[0]
        to_answer = self.requests_to_answer
        scorer = checks.scorer
        if sum(part.stat().st_size for part in parts) > allocator.free_in_host():
            console.notice(f"{path.name} is larger than the free memory, so llama.cpp is asked for ids alone.")
            to_answer = []
            scorer = None
            picture = None
        lengths = [len(request.ids) + _ANSWER_TOKENS for request in to_answer]
        lengths += [len(request.ids) + request.max_new_tokens for request in scorer.requests] if scorer else []
        lengths += [picture.context] if picture else []

        console.say("Asking llama.cpp for its ids and its answers")
        with self._serving(path, max(lengths, default=0) + _ANSWER_TOKENS, flags) as server:
            prompts = self._compare_prompts(server, path.name)
            answers = [self._answer(server, path.name, request) for request in to_answer]
            completions = self._held_out_answers(server, scorer) if scorer else None
            of_picture = picture.figures(server) if picture else {}
        scores = scorer.scores(path.name, completions) if scorer and completions else {}
        same = checks.verifier.are_greedy(expected, [answer for answer in answers if answer.ids])
        counts = {"prompts": prompts, "answers": len(answers), "same_answers": sum(same)} | of_picture
        return {"llama_cpp": counts} | ({"answered_by": PROGRAM} | scores if scores else {})

    @contextmanager
    def _serving(self, path: Path, context: int, flags: list[str]) -> Iterator[Server]:
        try:
            with bars.phase("Asking llama.cpp"), serving(path, context, flags) as server:
                yield server
        except ServerError as error:
            raise Failure(
                f"{PROGRAM} cannot serve {path.name}. Check that llama.cpp is recent enough for this model and its "
                f"chat template. {NOTHING_EXPORTED} It said:\n{error}"
            ) from None

    def _compare_prompts(self, server: Server, file_name: str) -> int:
        """Returns how many prompts were compared. llama.cpp's Jinja fails on some kinds of turn in some templates."""
        refusals = []
        for request in self.requests:
            try:
                self._check_ids(file_name, request, self._served_ids(server, request))
            except ServerError as error:
                refusals.append((request, error))
        if refusals:
            first_request, first_error = refusals[0]
            if len(refusals) == len(self.requests):
                raise first_error
            console.notice(
                f"this llama.cpp cannot serve {len(refusals)} of {len(self.requests)} prompts, such as "
                f"{first_request.origin}; a newer one may. It said: {first_error}"
            )
        return len(self.requests) - len(refusals)

    def _served_ids(self, server: Server, request: Request) -> list[int]:
        """The ids that llama.cpp builds for a request."""
        if self.chat.is_served_as_chat:
            text = server.ask("apply-template", **self._chat_body(request))["prompt"]
        else:
            text = self.chat.prompt_text(request.conversation()).removeprefix(self.chat.bos)
        return server.ask("tokenize", content=text, add_special=True)["tokens"]

    def _chat_body(self, request: Request) -> dict[str, Any]:
        """The request as a client would send it."""
        body: dict[str, Any] = {"messages": [_on_the_wire(turn) for turn in request.messages]}
        if request.tools:
            body["tools"] = request.tools
        defaults = self.template_defaults
        variables = {name: value for name, value in request.variables.items() if defaults.get(name) != value}
        if variables:
            body["chat_template_kwargs"] = variables
        return body

    def _check_ids(self, file_name: str, request: Request, served_ids: list[int]) -> None:
        if served_ids == request.ids:
            return
        position = common_prefix(np.array(request.ids), np.array(served_ids))
        around = slice(max(0, position - _SHOWN_TOKENS), position + _SHOWN_TOKENS)
        trained = self.chat.tokenizer.convert_ids_to_tokens(request.ids[around])
        served = self.chat.tokenizer.convert_ids_to_tokens(served_ids[around])
        raise Failure(
            f"llama.cpp prompts {file_name} with other ids than were trained, "
            f"from token {position + 1} of {request.origin}:\n"
            f"  trained    {trained}\n"
            f"  llama.cpp  {served}\n"
            "Check that the adapter's tokenizer and template are unchanged, and that llama.cpp is recent. "
            f"{NOTHING_EXPORTED}"
        )

    def _answer(self, server: Server, file_name: str, request: Request) -> Answer:
        try:
            reply = server.ask(
                "completion", prompt=request.ids, n_predict=_ANSWER_TOKENS, cache_prompt=False, **_GREEDY
            )
        except ServerError as error:
            # The server refuses an answer that is no valid UTF-8, and goes on. If it has died instead, this raises.
            server.ask("health")
            console.notice(f"llama.cpp gives no answer from {file_name} to {request.origin}: {error}")
            return Answer(tuple(request.ids), ())
        self._check_text(file_name, reply["tokens"], reply["content"])
        return Answer(tuple(request.ids), tuple(reply["tokens"]))

    def _held_out_answers(self, server: Server, scorer: Scorer) -> list[list[int]] | None:
        """The ids of each. None if no flag has asked for them, and they would take long."""
        started = time.monotonic()
        settings = _GREEDY | {"stop": list(scorer.detokenizer.stop_strings)}
        answers = []
        refusals = []
        with bars.counting("Answering held-out prompts", len(scorer.requests)) as count:
            for request in scorer.requests:
                try:
                    reply = server.ask("completion", prompt=request.ids, n_predict=request.max_new_tokens, **settings)
                    answers.append(reply["tokens"])
                except ServerError as error:
                    server.ask("health")
                    refusals.append(error)
                    answers.append([])
                count(1)
                seconds = time.monotonic() - started
                for_all = seconds / len(answers) * len(scorer.requests)
                if not scorer.is_asked_for and seconds > _SECONDS_TO_JUDGE_BY and for_all - seconds > _MOST_SECONDS:
                    console.notice(
                        f"llama.cpp would need {for_all / 60:.0f} minutes here to answer the held-out prompts, so it "
                        "is not asked. With --val_metrics, it is."
                    )
                    return None
        if refusals:
            prompts = console.counted(len(refusals), "held-out prompt")
            console.notice(f"llama.cpp refuses {prompts}, which count as answered with nothing: {refusals[0]}")
        return answers

    def _check_text(self, file_name: str, ids: list[int], text: str) -> None:
        """Fail if an answer's text lacks a token that users must see. llama.cpp leaves control tokens out of it."""
        tokens = self.chat.tokenizer.convert_ids_to_tokens(ids)
        for token in tokens:
            if token in self.chat.visible_tokens and token not in text:
                raise Failure(
                    f"llama.cpp leaves {token} out of the answers from {file_name}. It takes some names for control "
                    f"tokens of its own, so train with another. {NOTHING_EXPORTED}"
                )
        if not text.strip():
            written = "".join(tokens)
            console.notice(f"llama.cpp shows an empty answer from {file_name}, where the model writes {written}.")


def _requests(job: ExportJob) -> list[Request]:
    """The run's own requests and then the built-in ones, each with the ids that it should get."""
    chat = job.chat
    cached = _cached_requests(job.adapter)
    if not cached:
        console.notice("the cache has no whole prompt of this run, so llama.cpp is asked built-in ones.")
    if chat.renderer().template.has_date:  # A server writes the day on which it is asked.
        chat = chat.variant(day=datetime.date.today())
        cached = requests.tokenized(cached, chat)
    built_in = [_ONE_TURN, _SEVERAL_TURNS] if chat.is_served_as_chat else [_ONE_TURN]
    return cached + requests.tokenized(built_in, chat)


def _cached_requests(adapter: SavedAdapter) -> list[Request]:
    """The requests that the run left in the export's cache, or else in the cache that the run was given."""
    run = adapter.record
    if not run or not run.requests_key:
        return []
    caches = [adapter.hub.cache_dir]
    run_cache = run.config.hub.cache_dir
    if run_cache and Path(run_cache).expanduser().is_dir():
        caches.append(run_cache)
    for cache in caches:
        cached = requests.load(cache, run.requests_key)
        if cached:
            return cached
    return []


def _first_few(candidates: list[Request], context: int | None) -> list[Request]:
    """As many distinct requests as are quick to answer, and at least one if any leaves room for its answer."""
    chosen: list[Request] = []
    tokens = 0
    for request in candidates:
        has_room = context is None or len(request.ids) + _ANSWER_TOKENS < context
        is_quick = not chosen or tokens + len(request.ids) <= _MOST_PROMPT_TOKENS
        is_new = all(request.ids != earlier.ids for earlier in chosen)
        if has_room and is_quick and is_new:
            chosen.append(request)
            tokens += len(request.ids)
    return chosen[:_MOST_ANSWERS]


def _on_the_wire(turn: Message) -> Message:
    """A turn as OpenAI's API has it, with a call's arguments as text."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}
