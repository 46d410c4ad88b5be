"""Asking llama.cpp about a picture: does it answer, and is its prompt as long as transformers'?"""

from pathlib import Path
from typing import Any

import transformers

from nibbletune.export.job import ExportJob
from nibbletune.export.llama_cpp.server import Server, TooSlow
from nibbletune.io import console
from nibbletune.pictures import decoding, sample

_QUESTION = {"type": "text", "text": sample.QUESTION}
# The server refuses an answer that ends in half a character.
_ONE_LETTER: dict[str, Any] = {"max_tokens": 1, "grammar": "root ::= [a-z]"}
_MOST_SECONDS = 150  # A build that uses none of a CPU's vector instructions takes over a minute for each tile.


class PictureCheck:
    """One question about the built-in picture, with the prompt that the export's own processor makes of it."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        run = job.adapter.record
        turn = {"role": "user", "content": [{"type": "image"}, _QUESTION]}
        thinks = not (run and run.never_thinks)  # llama-server turns it on unasked.
        prompt = job.chat.tokenizer.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=False, enable_thinking=thinks
        )
        processor = transformers.AutoProcessor.from_pretrained(folder)
        (ids,) = processor(images=[[sample.built_in()]], text=[prompt], add_special_tokens=False)["input_ids"]
        self.prompt_tokens = len(ids)

    @property
    def context(self) -> int:
        """With room for a longer prompt, which is then reported and not refused."""
        return 2 * self.prompt_tokens

    def figures(self, server: Server) -> dict[str, int]:
        """It raises ServerError if the server refuses. Ask this last, since it may leave the server at work."""
        picture = decoding.data_uri(decoding.encode(sample.built_in()), "image/png")
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}, _QUESTION]}
        try:
            reply = server.ask("v1/chat/completions", _MOST_SECONDS, messages=[turn], **_ONE_LETTER)
        except TooSlow:
            console.notice(
                f"llama.cpp loads the projector file, but needs over {_MOST_SECONDS} seconds for a picture here, "
                "so its answer is not checked."
            )
            return {}
        served = reply["usage"]["prompt_tokens"]
        if served != self.prompt_tokens:
            console.notice(
                f"llama.cpp makes {served:,} tokens of a question about a picture, and transformers "
                f"{self.prompt_tokens:,}. It sizes or places pictures in another way than training did."
            )
        return {"picture_prompt_tokens": served, "trained_picture_prompt_tokens": self.prompt_tokens}
