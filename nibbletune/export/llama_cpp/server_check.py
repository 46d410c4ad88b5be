"""Asking llama.cpp itself: does it prompt a GGUF file with the trained ids, and does it answer as the model does?"""

import datetime
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nibbletune.data import requests
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Message
from nibbletune.data.packing import common_prefix
from nibbletune.data.requests import Request
from nibbletune.devices import allocator
from nibbletune.export.llama_cpp.server import PROGRAM, Server, ServerError, serving
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.model.adapter_files import SavedAdapter

_ANSWERS, _ANSWER_TOKENS = 3, 32
_ANSWERED_TOKENS = 1024  # Of all those prompts together, since the merged model reads them too.
_SHOWN_TOKENS = 4  # On each side of a difference.
_QUESTION = {"role": "user", "content": "Why does ice float on water?"}
_FOLLOWING = [{"role": "assistant", "content": "It is less dense."}, {"role": "user", "content": "By 9%, isn't it?"}]
_BUILT_IN = [Request([_QUESTION]), Request([_QUESTION, *_FOLLOWING])]
_ANYWAY = "Nothing was exported. --verify False exports it anyway."


class Answer(NamedTuple):
    prompt: tuple[int, ...]
    ids: tuple[int, ...]  # Empty if the server gave an error.


class Served(NamedTuple):
    prompts: int  # That got the trained ids.
    answers: list[Answer]


class ServerCheck:
    def __init__(self, adapter: SavedAdapter, chat: ChatFormat, context: int | None) -> None:
        """`context` is the model's."""
        self.chat = chat
        self.defaults = dict(chat.settings.variables)  # What the template has, so that no client needs to send it.
        if not (adapter.record and adapter.record.never_thinks):
            self.defaults.pop("enable_thinking", None)  # llama-server turns it on unasked.
        own = _own_requests(adapter)
        if not own:
            console.notice("the cache has no whole prompt of this run, so llama.cpp is asked built-in ones.")
        if chat.renderer().template.has_date:  # A server writes the day on which it is asked.
            chat = chat.variant(day=datetime.date.today())
            own = requests.tokenized(own, chat)
        self.requests = own + requests.tokenized(_BUILT_IN if chat.is_served_as_chat else _BUILT_IN[:1], chat)
        self.answered = _first_few(self.requests, context)

    @staticmethod
    def is_possible() -> bool:
        if not shutil.which(PROGRAM):
            console.notice(f"{PROGRAM} is not on PATH, so llama.cpp is not asked how it prompts and answers.")
        return bool(shutil.which(PROGRAM))

    def run(self, path: Path) -> Served:
        """Fail on any difference in ids, and return the greedy answers."""
        answered = self.answered
        if path.stat().st_size > allocator.free_in_host():
            console.notice(f"{path.name} is larger than the free memory, so llama.cpp is asked for ids alone.")
            answered = []
        context = max((len(request.ids) for request in answered), default=0) + 2 * _ANSWER_TOKENS
        try:
            with bars.phase("Asking llama.cpp"), serving(path, context) as server:
                prompts = self._compare_ids(server, path.name)
                return Served(prompts, [self._answer(server, path.name, request) for request in answered])
        except ServerError as said:
            raise Failure(
                f"{PROGRAM} cannot serve {path.name}. Check that llama.cpp is recent enough for this model and its "
                f"chat template. {_ANYWAY} It said:\n{said}"
            ) from None

    def _compare_ids(self, server: Server, name: str) -> int:
        """Returns how many prompts were compared. llama.cpp's Jinja fails on some kinds of turn in some templates."""
        refusals = []
        for request in self.requests:
            try:
                self._compare(name, request, self._served_ids(server, request))
            except ServerError as said:
                refusals.append((request, said))
        if len(refusals) == len(self.requests):
            raise refusals[0][1]
        for request, refusal in refusals[:1]:
            console.notice(
                f"this llama.cpp cannot serve {len(refusals)} of {len(self.requests)} prompts, such as "
                f"{request.origin}; a newer one may. It said: {refusal}"
            )
        return len(self.requests) - len(refusals)

    def _served_ids(self, server: Server, request: Request) -> list[int]:
        if not self.chat.is_served_as_chat:
            text = self.chat.prompt_text(request.conversation()).removeprefix(self.chat.bos)
        else:
            body: dict[str, Any] = {"messages": list(map(_on_the_wire, request.messages))}
            body |= {"tools": request.tools} if request.tools else {}
            variables = {name: value for name, value in request.variables.items() if self.defaults.get(name) != value}
            body |= {"chat_template_kwargs": variables} if variables else {}
            text = server.ask("apply-template", **body)["prompt"]
        return server.ask("tokenize", content=text, add_special=True)["tokens"]

    def _compare(self, name: str, request: Request, served: list[int]) -> None:
        if served == request.ids:
            return
        place = common_prefix(np.array(request.ids), np.array(served))
        around = slice(max(0, place - _SHOWN_TOKENS), place + _SHOWN_TOKENS)
        trained, theirs = (self.chat.tokenizer.convert_ids_to_tokens(ids[around]) for ids in (request.ids, served))
        raise Failure(
            f"llama.cpp prompts {name} with other ids than were trained, from token {place + 1} of {request.origin}:\n"
            f"  trained    {trained}\n  llama.cpp  {theirs}\n"
            f"Check that the adapter's tokenizer and template are unchanged, and that llama.cpp is recent. {_ANYWAY}"
        )

    def _answer(self, server: Server, name: str, request: Request) -> Answer:
        greedy = {"temperature": 0, "repeat_penalty": 1, "n_predict": _ANSWER_TOKENS, "cache_prompt": False}
        try:
            reply = server.ask("completion", prompt=request.ids, return_tokens=True, **greedy)
        except ServerError as said:
            server.ask("health")  # It refuses an answer that is no valid UTF-8, and goes on.
            console.notice(f"llama.cpp gives no answer from {name} to {request.origin}: {said}")
            return Answer(tuple(request.ids), ())
        self._check_shown(name, reply["tokens"], reply["content"])
        return Answer(tuple(request.ids), tuple(reply["tokens"]))

    def _check_shown(self, name: str, ids: list[int], content: str) -> None:
        """llama.cpp leaves control tokens out of an answer's text."""
        tokens = self.chat.tokenizer.convert_ids_to_tokens(ids)
        for token in tokens:
            if token in self.chat.visible_tokens and token not in content:
                raise Failure(
                    f"llama.cpp leaves {token} out of the answers from {name}. It takes some names for control "
                    f"tokens of its own, so train with another. {_ANYWAY}"
                )
        if not content.strip():
            console.notice(f"llama.cpp shows an empty answer from {name}, where the model writes {''.join(tokens)}.")


def _own_requests(adapter: SavedAdapter) -> list[Request]:
    """From the export's cache, or else from the one that the run was given."""
    run = adapter.record
    if not run or not run.requests_key:
        return []
    given = run.config.hub.cache_dir
    caches = [adapter.hub.cache_dir, *([given] if given and Path(given).expanduser().is_dir() else [])]
    found = (requests.load(cache, run.requests_key) for cache in caches)
    return next(filter(None, found), [])


def _first_few(candidates: list[Request], context: int | None) -> list[Request]:
    """As many as are quick to answer, and at least one if any leaves room for its answer."""
    chosen: list[Request] = []
    for request in candidates:
        has_room = context is None or len(request.ids) + _ANSWER_TOKENS < context
        is_quick = not chosen or sum(len(each.ids) for each in (*chosen, request)) <= _ANSWERED_TOKENS
        if has_room and is_quick and all(request.ids != each.ids for each in chosen):
            chosen.append(request)
    return chosen[:_ANSWERS]


def _on_the_wire(turn: Message) -> Message:
    """OpenAI's API has a call's arguments as text."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}
