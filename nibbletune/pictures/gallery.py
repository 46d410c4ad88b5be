"""The pictures that a job has met, each once, by their content."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from filelock import FileLock
from PIL import Image
from xxhash import xxh3_128_hexdigest

from nibbletune.io import files
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.pictures import decoding, marks, references, sample, tokens

_BUILT_IN = "0" * 32  # In place of a digest.


class Layout(NamedTuple):
    """What the base's processor makes of a picture of some size."""

    text: str  # That stands for it in a prompt.
    tokens: int  # The placeholders in that.
    patches: int  # That the tower reads.
    grid: list[int]  # Of those, where positions have several dimensions. Otherwise it is empty.


class Picture(NamedTuple):
    """One that has been decoded and measured."""

    digest: str  # Of its file's bytes.
    path: str
    size: tuple[int, int]
    tokens: int
    patches: int
    grid: list[int]

    @property
    def key(self) -> int:
        return tokens.key_of(self.digest)

    def pixels(self) -> Image.Image:
        if self.digest == _BUILT_IN:
            return sample.built_in()
        with suppress(BadRow):
            content = references.read_file(Path(self.path))
            if xxh3_128_hexdigest(content) == self.digest:
                return decoding.decode(content)
        raise UsageError(
            f"{self.path} has changed or gone since the data was read. Restore it, and repeat the command."
        )


class Processor(Protocol):
    """The base's own. `base/processor.py` has it."""

    placeholder_id: int

    @property
    def marker(self) -> str:
        """What the chat template writes for a picture."""

    def layout(self, size: tuple[int, int]) -> Layout: ...

    def prepare(self, image: Image.Image, text: str | None = None) -> dict[str, Any]:
        """The model's inputs."""

    def template_as_served(self, template: str) -> str:
        """The chat template, with whatever a server would add around a picture."""

    def settings(self) -> Any:
        """All that decides what it makes of a picture."""

    def fingerprint(self) -> str:
        """A digest that changes whenever its settings do, and takes no time."""


class Gallery:
    """Finds pictures, and turns the marks in a text into their tokens."""

    def __init__(self, processor: Processor, cache_dir: str | None, may_fetch: bool = False) -> None:
        self.processor = processor
        self.cache_dir = cache_dir
        self.may_fetch = may_fetch
        self.pictures: dict[int, Picture] = {}

    def find(self, reference: str, folder: Path) -> Picture:
        """Read, decode and measure a picture. A path is relative to `folder`."""
        path = references.path_of(reference)
        try:
            if path:
                path = (folder / path).absolute()
            content = references.read_file(path) if path else references.read_other(reference, self.may_fetch)
            digest = xxh3_128_hexdigest(content)
            known = self.pictures.get(tokens.key_of(digest))
            if known and known.digest != digest:
                raise BadRow(f"has by chance the same key as {known.path}; save it again")
            size = known.size if known else decoding.decode(content).size
            return self._add(digest, str(path or self._kept(digest, content)), size)
        except BadRow as fault:
            raise BadRow(f"the picture {references.name_of(reference)} {fault}") from None

    def built_in(self) -> Picture:
        return self._add(_BUILT_IN, "the built-in picture", sample.built_in().size)

    def include(self, pictures: Iterable[Picture]) -> None:
        self.pictures |= {picture.key: picture for picture in pictures}

    def pictures_in(self, ids: np.ndarray | list[int]) -> list[Picture]:
        return [self.pictures[key] for key in tokens.pictures_in(np.asarray(ids, np.int64))]

    def paths_in(self, turns: Iterable[dict[str, Any]]) -> tuple[str, ...]:
        return tuple(self.pictures[int(key)].path for key in marks.in_turns(turns))

    def with_marks(self, rendered: str, keys: list[str]) -> str:
        """A template's text, with these pictures' marks back where it wrote its own marker."""
        first, *others = rendered.split(self.processor.marker)
        if len(others) != len(keys):
            raise BadRow(
                "the prompt format has no place for its pictures. Use --prompt_type chat, with a --chat_template that "
                f"writes {self.processor.marker} for each part of the type image"
            )
        return first + "".join(marks.mark(key) + stretch for key, stretch in zip(keys, others, strict=True))

    def expanded(self, text: str) -> str:
        """The text as the processor would tokenize it, with placeholders for its marks."""
        return marks.replaced(text, lambda key: self.processor.layout(self.pictures[int(key)].size).text)

    def with_own_ids(self, ids: list[int], text: str) -> list[int]:
        """The ids of the `expanded` text, with each picture's own in place of the placeholders."""
        keys = map(int, marks.contents(text))
        own = np.concatenate([tokens.of_picture(key, self.pictures[key].tokens) for key in keys])
        merged = np.array(ids, np.int64)
        is_placeholder = merged == self.processor.placeholder_id
        if is_placeholder.sum() != len(own):
            raise BadRow("the tokenizer does not give its pictures the tokens that they need. Use the base's own")
        merged[is_placeholder] = own
        return merged.tolist()

    def _add(self, digest: str, path: str, size: tuple[int, int]) -> Picture:
        layout = self.processor.layout(size)
        if layout.tokens > tokens.MOST_TOKENS:
            raise BadRow(f"takes more than the limit of {tokens.MOST_TOKENS:,} tokens; lower --max_pixels")
        picture = Picture(digest, path, size, layout.tokens, layout.patches, layout.grid)
        self.pictures[picture.key] = picture
        return picture

    def _kept(self, digest: str, content: bytes) -> Path:
        """A file in the cache, for a picture that has none."""
        cache = files.cache_folder(self.cache_dir)
        path = cache / "pictures" / digest
        with FileLock(cache / "pictures.lock"):
            if not path.is_file() or path.read_bytes() != content:
                with files.staged(path) as staging:
                    staging.write_bytes(content)
        return path.absolute()
