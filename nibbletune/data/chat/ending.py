"""Where a template's answers end: at the token at which a server stops."""

import os
from dataclasses import dataclass

from nibbletune.data.chat.control import any_of
from nibbletune.data.chat.template import (
    ANSWER,
    ANSWER_TURN,
    ARGUMENT,
    CALL_TURN,
    RESULT_TURN,
    TOOLS,
    USER_TURN,
    ChatTemplate,
)


@dataclass(frozen=True)
class Ending:
    """What a template writes at the end of an answer."""

    before_stop: str  # What the template writes between an answer and its stop token.
    trailer: str = ""  # What it writes after that token, which is cut off.
    has_stop: bool = True  # If not, a conversation's last answer gets the EOS.
    next_turn: str = ""  # If it writes nothing, as GLM's, the stop token is the one that opens the next turn,
    next_result: str = ""  # or the result of a call.

    @classmethod
    def of(cls, template: ChatTemplate) -> "Ending":
        def after(stand_in: str, *turns: dict[str, object], ask: bool = False) -> str:
            """What the template writes after the stand-in, when these turns follow a question."""
            tools = TOOLS if stand_in == ARGUMENT else None
            return template.render([USER_TURN, *turns], tools, {}, ask).partition(stand_in)[2]

        tail = after(ANSWER, ANSWER_TURN)
        tail_if_followed = after(ANSWER, ANSWER_TURN, USER_TURN, ask=True)
        added_token = any_of(token for token in template.tokenizer.get_added_vocab() if token.strip())

        next_turn = added_token.match(tail_if_followed)
        if not tail and next_turn:
            result = after(ARGUMENT, CALL_TURN, RESULT_TURN, ask=True).removeprefix(after(ARGUMENT, CALL_TURN))
            next_result = added_token.match(result) or next_turn
            return cls(before_stop="", next_turn=next_turn[0], next_result=next_result[0])

        stop = added_token.search(tail)
        if not stop:
            before_stop = tail.rstrip()
            return cls(before_stop, trailer=tail.removeprefix(before_stop), has_stop=False)

        # Some close the text and then the turn. What follows only the last turn, or asks for another, is not the stop.
        always_asks = template.render([USER_TURN], None, {}) == template.render([USER_TURN], None, {}, ask=True)
        in_every_turn = "" if always_asks else os.path.commonprefix([tail, tail_if_followed])  # noqa: RUF071 - texts.
        while stop[0] != template.tokenizer.eos_token and (further := added_token.match(in_every_turn, stop.end())):
            stop = further
        return cls(before_stop=tail[: stop.start()], trailer=tail[stop.end() :])

    def close(self, answer: str, is_call: bool) -> str:
        """A rendered answer, made to end at its stop token."""
        return answer.removesuffix(self.trailer) + (self.next_result if is_call else self.next_turn)
