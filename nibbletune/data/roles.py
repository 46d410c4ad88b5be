"""A data set's own names for its speakers, and for the keys of a turn."""

from typing import Any, ClassVar

_ROLE_OF_SETTING = {
    "system_role": "system",
    "user_role": "user",
    "assistant_role": "assistant",
    "call_role": "function_call",
    "tool_role": "tool",
}
_KEY_OF_SETTING = {"role_key": "role", "content_key": "content"}


class RoleNames:
    """What pairs of --columns such as `user_role=customer` and `role_key=speaker` say."""

    SETTINGS: ClassVar = (*_ROLE_OF_SETTING, *_KEY_OF_SETTING)

    def __init__(self) -> None:
        self.roles: dict[str, str] = {}  # From the data's name to ours.
        self.keys: dict[str, str] = {}  # The same.

    def __bool__(self) -> bool:
        return bool(self.roles or self.keys)

    def set(self, setting: str, name: str) -> None:
        if setting in _ROLE_OF_SETTING:
            self.roles[name] = _ROLE_OF_SETTING[setting]
        else:
            self.keys[name] = _KEY_OF_SETTING[setting]

    def renamed(self, cell: Any) -> Any:
        """A turn or a list of them, in our names. Anything else stays as it is."""
        if isinstance(cell, list):
            return [self.renamed(turn) for turn in cell]
        if not isinstance(cell, dict):
            return cell
        turn = dict(cell)
        for key in cell:
            our_key = self.keys.get(key.strip().lower())
            if our_key:
                turn[our_key] = turn.pop(key)
        for key, role in turn.items():
            if key.strip().lower() in ("role", "from"):
                turn[key] = self.roles.get(str(role).strip().lower(), role)
        return turn
