"""Tools, calls and results in the one form that chat templates expect."""

from typing import Any

from nibbletune.data.json_text import decoded
from nibbletune.data.parts import as_text
from nibbletune.io.errors import BadRow

_PARAMETERS = ("input_schema", "inputSchema", "args_schema", "parametersJsonSchema")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_IDS = ("id", "call_id", "tool_call_id")
_CALL_KEYS = {"name", "function", "type", "index", *_ARGUMENTS, *_CALL_IDS}
_RESULT_KEYS = ("name", "tool_call_id", "response")


def tool_schemas(value: Any) -> list[Any] | None:
    """A row's tools as OpenAI writes them, or None if it has none."""
    value = decoded(value, "the list of tools") if value else []
    schemas = [decoded(tool, "a tool") for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow("each tool must be a JSON object")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas]
    return [tool | {"function": _with_parameters(tool["function"])} for tool in tools] or None


def read_call(value: Any) -> dict[str, Any]:
    """A call as OpenAI writes it, but with its arguments decoded."""
    call = decoded(value, "a call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    given = [(key, item) for key, item in (call | function).items() if item not in (None, "", {}, [])]
    for key, _ in given:
        if key not in _CALL_KEYS:
            raise BadRow(f"a tool call has the unknown key {key!r}. Its arguments belong under 'arguments'")
    # Templates encode the arguments themselves; left as a string, they would be encoded twice.
    arguments = [decoded(item, "a call's arguments") for key, item in given if key in _ARGUMENTS] or [{}]
    if any(other != arguments[0] for other in arguments):
        raise BadRow("a tool call has two sets of arguments. Keep the one under 'arguments'")
    ids = [call[key] for key in _CALL_IDS if key in call]
    identity = {"id": ids[-1]} if ids else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments[0]}}


def read_results(value: Any) -> list[dict[str, Any]]:
    """Gemma's `tool_responses`, as turns. `response` keeps each as it was, for the templates that write it so."""
    results = decoded(value or [], "tool_responses")
    if not isinstance(results, list) or not all(isinstance(item, dict) and "response" in item for item in results):
        raise BadRow('tool_responses must be a list such as [{"name": "...", "response": ...}]')
    kept = [{key: result[key] for key in _RESULT_KEYS if key in result} for result in results]
    return [{"role": "tool", "content": as_text(result["response"])} | result for result in kept]


def in_order_of(calls: list[dict[str, Any]], results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The results in the order of their calls, if their ids or else their names tell that.

    Most templates write no ids, so only its place tells the model which call a result is of.
    """
    by_id = ([call.get("id") for call in calls], [result.get("tool_call_id") for result in results])
    by_name = ([call["function"]["name"] for call in calls], [result.get("name") for result in results])
    for call_keys, result_keys in (by_id, by_name):
        if all(key is not None and call_keys.count(key) == 1 for key in result_keys):
            order = sorted(range(len(results)), key=lambda index: call_keys.index(result_keys[index]))
            return [results[index] for index in order]
    return results


def _with_parameters(function: Any) -> Any:
    """The function, with its schema under `parameters`, whatever a vendor calls that."""
    if not isinstance(function, dict) or "parameters" in function:
        return function
    return {"parameters" if key in _PARAMETERS else key: value for key, value in function.items()}
