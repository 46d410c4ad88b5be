"""A few of a run's own prompts, as a client would send them. The export sends them to llama.cpp.

They are kept in the cache, beside the tokens, because run folders get shared.
"""

import json
import unicodedata
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nibbletune.data import json_text
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation, Message
from nibbletune.io import files
from nibbletune.io.errors import BadRow

MOST_TOKENS = 2048  # Of a row that is chosen.
_OF_EACH_KIND = 3
_MOST_REQUESTS = 16
_CLIENTS_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")


@dataclass(frozen=True)
class Request:
    """One prompt, as a client sends it to a chat API."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.
    origin: str = "a built-in prompt"
    ids: list[int] = field(default_factory=list)  # Of the whole prompt, once the run's format is known.

    @classmethod
    def of(cls, row: Conversation, variables: dict[str, Any], origin: str) -> "Request":
        """The request for the row's last answer, with composed text (NFC) and whole numbers, as llama.cpp needs."""
        tools = [_as_a_server_keeps(tool) for tool in row.tools] if row.tools else None
        content = json_text.write([list(map(_as_sent, _prompt_of(row))), tools, variables])
        composed = unicodedata.normalize("NFC", content)
        messages, tools, variables = json.loads(composed, parse_float=lambda number: int(float(number)))
        return cls(messages, tools, variables, origin)

    def conversation(self) -> Conversation:
        return Conversation(self.messages, self.tools, variables=self.variables)

    def tokenized(self, chat: ChatFormat) -> "Request":
        """The request with its ids, and with every variable that they depend on."""
        row = self.conversation()
        row.variables = chat.renderer_of(row).variables_of(row)
        return replace(self, variables=row.variables, ids=chat.encoder.encode(chat.prompt_text(row)))


def is_wanted(row: Conversation, chosen: list[dict[str, Any]]) -> bool:
    """Whether the row adds to those chosen so far: the first few of each kind."""
    prompt = _prompt_of(row)
    if len(chosen) >= _MOST_REQUESTS or row.is_verbatim or row.has_pictures:
        return False
    if not prompt or prompt[-1]["role"] not in ("user", "tool"):
        return False
    kind = _kind(prompt, row.tools)
    return sum(_kind(request["messages"], request["tools"]) == kind for request in chosen) < _OF_EACH_KIND


def tokenized(requests: list[Request], chat: ChatFormat) -> list[Request]:
    """The requests that this format can ask, with their ids. A row may have been trained in a layout of its own."""
    kept = []
    for request in requests:
        try:
            kept.append(request.tokenized(chat))
        except BadRow:
            continue
    return kept


def has_unusual_tools(row: Conversation) -> bool:
    """Whether a server would drop or reorder some keys of its tools."""
    for tool in row.tools or ():
        kept = _as_a_server_keeps(tool)
        if kept is not tool and (kept != tool or _key_order(kept) != _key_order(tool)):
            return True
    return False


def save(requests: list[Request], cache_dir: str | None) -> str:
    """Put them into the cache. Returns the key to load them by."""
    content = json.dumps(list(map(asdict, requests)))
    key = files.digest(content)
    files.write_text(_path(cache_dir, key), content)
    return key


def load(cache_dir: str | None, key: str) -> list[Request]:
    """The requests that were saved under this key: none if this cache does not have them whole."""
    try:
        return [Request(**fields) for fields in json.loads(_path(cache_dir, key).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _path(cache_dir: str | None, key: str) -> Path:
    return files.cache_folder(cache_dir) / f"{Path(key).name}.requests.json"


def _prompt_of(row: Conversation) -> list[Message]:
    return row.messages if row.awaits_answer else row.messages[:-1]


def _kind(messages: list[Message], tools: list[Any] | None) -> tuple[set[str], bool]:
    return {turn["role"] for turn in messages}, bool(tools)


def _key_order(tool: dict[str, Any]) -> list[str]:
    return [*tool, *tool["function"]]


def _as_sent(turn: Message) -> Message:
    """The turn as a client sends it. A chat API has no field for Alpaca's input, so that follows the instruction."""
    sent = {key: turn[key] for key in _CLIENTS_KEYS if key in turn}
    if "input" in turn:
        sent["content"] += f"\n\n{turn['input']}"
    return sent


def _as_a_server_keeps(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool with only the fields that servers parse it into, in their order."""
    function = tool["function"]
    if not isinstance(function, dict):
        return tool
    kept = {
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": kept}
