"""Rows that nest their parts, as the cloud services' tuning files and Self-Instruct do, brought to flat columns."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nibbletune.data.readers.text import RowWithPlace
from nibbletune.io.errors import BadRow

Row = dict[str, Any]


def with_instances_apart(rows: Iterable[RowWithPlace], known_columns: Collection[str]) -> Iterator[RowWithPlace]:
    """Each of a row's `instances` is a row, with the instruction that they share."""
    for where, row in rows:
        instances = _objects(row.get("instances")) if isinstance(row, dict) and "instances" not in known_columns else []
        if isinstance(row, dict) and any(key.lower() in known_columns for instance in instances for key in instance):
            for number, instance in enumerate(instances, 1):
                yield f"{where}, instance {number}", _without(row, "instances") | instance
        else:
            yield where, row


def flattened(row: Row) -> Row:
    try:
        return _bedrock(_gemini(_openai(row)))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise BadRow(f"it is laid out as Gemini's or Bedrock's rows are, but a part is wrong ({error!r})") from None


def _openai(row: Row) -> Row:
    """Its preference files have the messages and the tools inside `input`."""
    if "preferred_output" in row and isinstance(row.get("input"), dict):
        return _without(row, "input") | row["input"]
    return row


def _gemini(row: Row) -> Row:
    if not any("parts" in turn for turn in _objects(row.get("contents"))):
        return row
    system = row.get("systemInstruction") or row.get("system_instruction")
    flat = _without(row, "contents", "systemInstruction", "system_instruction", "completions")
    flat["messages"] = [{"role": "user"} | turn for turn in row["contents"]]
    if system:
        flat["system"] = system["parts"] if isinstance(system, dict) else system
    if row.get("tools"):
        flat["tools"] = [
            function
            for tool in row["tools"]
            for function in tool.get("functionDeclarations") or tool["function_declarations"]
        ]
    if row.get("completions"):
        ranked = sorted(row["completions"], key=lambda scored: float(scored["score"]))
        worst = -1 if float(ranked[0]["score"]) == float(ranked[-1]["score"]) else 0  # A tie is no preference.
        flat["rejected"], flat["chosen"] = ([{"role": "model"} | ranked[end]["completion"]] for end in (worst, -1))
    return flat


def _bedrock(row: Row) -> Row:
    if isinstance(row.get("toolConfig"), dict):
        specs = [tool["toolSpec"] for tool in row["toolConfig"]["tools"]]
        tools = [_without(spec, "inputSchema") | {"parameters": spec["inputSchema"]["json"]} for spec in specs]
        row = _without(row, "toolConfig") | {"tools": tools}
    messages = _objects(row.get("messages"))
    if messages and (candidates := messages[-1].get("candidates")):
        sides = {each["preferenceLabel"]: [{"role": "assistant", "content": each["content"]}] for each in candidates}
        row = row | {"messages": messages[:-1], "chosen": sides["preferred"], "rejected": sides.get("non-preferred")}
    return row


def _objects(value: Any) -> list[Row]:
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}
