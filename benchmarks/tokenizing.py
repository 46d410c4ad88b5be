"""How the time to tokenize a chat grows with its turns.

python benchmarks/tokenizing.py [--model NAME] [--turns 100 1000]
"""

import argparse
import timeit
from functools import partial

from nibbletune.base.repository import Repository
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config.options import HubOptions
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.runs.record import PromptFormat

ROUNDS = 5


def tokenize(chat: ChatFormat, turns: int) -> None:
    roles = ("user", "assistant")
    messages = [{"role": roles[turn % 2], "content": f"This is turn {turn} of the chat."} for turn in range(turns)]
    list(chat.example(Conversation(messages)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    chat = ChatFormat(load_tokenizer(Repository(arguments.model, HubOptions())), PromptFormat())
    for turns in arguments.turns:
        seconds = min(timeit.repeat(partial(tokenize, chat, turns), number=1, repeat=ROUNDS))
        print(f"{turns:,} turns: {seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main()
