"""Rows that nest their parts, as the cloud services' tuning files and Self-Instruct do, brought to flat columns."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nibbletune.data.readers.text import RowWithPlace
from nibbletune.io.errors import BadRow

Row = dict[str, Any]


def with_instances_apart(rows: Iterable[RowWithPlace], known_columns: Collection[str]) -> Iterator[RowWithPlace]:
    """The rows, with each of a row's `instances` as a row, which has the instruction that they share."""
    for place, row in rows:
        if isinstance(row, dict) and _has_instances(row, known_columns):
            for number, instance in enumerate(row["instances"], 1):
                yield f"{place}, instance {number}", _without(row, "instances") | instance
        else:
            yield place, row


def _has_instances(row: Row, known_columns: Collection[str]) -> bool:
    if "instances" in known_columns:  # --columns names it as a column.
        return False
    return any(key.lower() in known_columns for instance in _objects(row.get("instances")) for key in instance)


def flattened(row: Row) -> Row:
    """A row of OpenAI's, Gemini's or Bedrock's with a column for each part. Any other row stays as it is."""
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
        worst, best = ranked[0], ranked[-1]
        if float(worst["score"]) == float(best["score"]):
            worst = best  # A tie is no preference.
        flat["rejected"] = [{"role": "model"} | worst["completion"]]
        flat["chosen"] = [{"role": "model"} | best["completion"]]
    return flat


def _bedrock(row: Row) -> Row:
    if isinstance(row.get("toolConfig"), dict):
        specs = [tool["toolSpec"] for tool in row["toolConfig"]["tools"]]
        tools = [_without(spec, "inputSchema") | {"parameters": spec["inputSchema"]["json"]} for spec in specs]
        row = _without(row, "toolConfig") | {"tools": tools}
    messages = _objects(row.get("messages"))
    if messages and messages[-1].get("candidates"):
        sides = {
            candidate["preferenceLabel"]: [{"role": "assistant", "content": candidate["content"]}]
            for candidate in messages[-1]["candidates"]
        }
        row = row | {"messages": messages[:-1], "chosen": sides["preferred"], "rejected": sides.get("non-preferred")}
    return row


def _objects(value: Any) -> list[Row]:
    """The value if it is a list of objects, or else an empty list."""
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []


def _without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}
