"""A GGUF file as a model's repository. The small files that a model's folder would have are made from its header.

They are kept in the cache, with the list of its tensors, since reading a header takes seconds.
"""

import math
import os
import re
from collections import Counter
from pathlib import Path

import gguf
import msgspec
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType as Type
from gguf import Keys

from nibbletune.base.llama_cpp import configs, vocabulary
from nibbletune.base.llama_cpp.families import Unsupported
from nibbletune.base.llama_cpp.header import Header, StoredTensor, damaged, part_names
from nibbletune.base.repository import Repository, fetch
from nibbletune.config.options import HubOptions
from nibbletune.formats import ggml
from nibbletune.formats.checkpoints.gguf import GGUF
from nibbletune.io import bars, files
from nibbletune.io.errors import UsageError, brief

FLOAT_TYPES = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
ROPE_FACTORS = "rope_freqs.weight"
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)[/:](.+\.gguf)")
_BY_TYPE = re.compile(r"[\w./-]+:\w+")  # As llama.cpp and Ollama name a file on the hub.
_TENSORS = "tensors.json"


def open_repository(name: str, hub: HubOptions, revision: str | None = None) -> Repository:
    """A model's folder, hub repository or GGUF file. Ollama's files have no suffix."""
    local = Path(name).expanduser()
    if not local.exists() and _BY_TYPE.fullmatch(name):
        raise UsageError(f"{name} names a type. Name the file itself, as in {name.partition(':')[0]}/FILE.gguf.")
    is_gguf = local.is_file() or (name.endswith(".gguf") and not local.is_dir())
    return GGUFRepository(name, hub, revision) if is_gguf else Repository(name, hub, revision)


class GGUFRepository(Repository):
    """A local file, or one on the hub as USER/REPOSITORY/FILE.gguf. Creating one refuses a file that we cannot read."""

    def __init__(self, name: str, hub: HubOptions, revision: str | None) -> None:
        self.hub = hub
        local = Path(name).expanduser()
        on_the_hub = None if local.is_file() else _ON_THE_HUB.fullmatch(name)
        if on_the_hub and not Path(on_the_hub[1]).is_dir():
            self.name = name
            self.commit, self.parts = _downloaded(on_the_hub[1], on_the_hub[2], hub, revision)
        else:
            self.parts = _local_parts(Path(os.path.abspath(local)))
            self.name = str(self.parts[0])
            self.commit = None
        self.folder = self._described()
        self.tensors = msgspec.json.decode((self.folder / _TENSORS).read_bytes(), type=dict[str, StoredTensor])

    @property
    def location(self) -> str:
        return str(self.folder)

    def file(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.is_file() else None

    def read(self, stored: StoredTensor, index: int | None = None) -> np.ndarray:
        """A tensor's bytes, with its rows' last. With an `index`, only that matrix of a stack."""
        shape = gguf.quant_shape_to_byte_shape(stored.shape if index is None else stored.shape[1:], stored.type)
        size = math.prod(shape)
        path = self.parts[stored.part]
        content = np.fromfile(path, np.uint8, size, offset=stored.offset + size * (index or 0))
        if len(content) < size:
            raise damaged(path, "it ends inside a tensor")
        return content.reshape(shape)

    def _described(self) -> Path:
        """The folder of small files, which is filled first if these parts or our code are new."""
        parts = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in self.parts]
        code = [files.checksum(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
        folder = files.cache_folder(self.hub.cache_dir) / files.digest(parts, code)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / _TENSORS).is_file():
                files.remove(folder)
                with files.staged(folder) as staging, bars.phase("Reading the GGUF file"):
                    staging.mkdir()
                    self._describe(staging)
        return folder

    def _describe(self, folder: Path) -> None:
        try:
            self._write_small_files(Header.read(self.parts), folder)
        except Unsupported as what:
            raise UsageError(
                f"{self.name} holds {what}, which nibbletune cannot read from GGUF. "
                "Use a file in q8_0, q4_0 or a K type of a family that docs/models.md lists, or the model's own folder."
            ) from None
        except KeyError as missing:
            raise damaged(self.name, f"it lacks {missing}") from None
        except (UsageError, OSError):
            raise
        except Exception as error:  # Config classes and tokenizers check their settings with errors of many types.
            raise damaged(self.name, f"its settings make no model ({brief(error)})") from None

    def _write_small_files(self, header: Header, folder: Path) -> None:
        if header.metadata.get(Keys.General.TYPE) == gguf.GGUFType.ADAPTER:
            raise UsageError(f"{self.name} is an adapter. Give --base_model the file of its base.")
        factors = header.tensors.get(ROPE_FACTORS)
        config = configs.model_config(header, self.read(factors).view(np.float32) if factors else None)
        files.write_json(folder / "config.json", config | _storage(header))
        files.write_json(folder / "generation_config.json", configs.generation_config(header.metadata))
        vocabulary.write_tokenizer(header.metadata, folder)
        (folder / _TENSORS).write_bytes(msgspec.json.encode(header.tensors))


def _storage(header: Header) -> configs.Settings:
    """What a config says of how the weights are stored."""
    for name, stored in header.tensors.items():
        if stored.type not in (*FLOAT_TYPES, *ggml.TYPES):
            raise Unsupported(f"{name} in {stored.type.name}")
    in_layers = [stored for name, stored in header.tensors.items() if name.startswith("blk.")]
    weights_by_type = Counter[Type]()
    for stored in in_layers:
        weights_by_type[stored.type] += math.prod(stored.shape)
    if all(stored.type in FLOAT_TYPES for stored in header.tensors.values()):
        return {"torch_dtype": FLOAT_TYPES[header.tensors["token_embd.weight"].type]}
    return {"torch_dtype": "bfloat16", "quantization_config": GGUF.settings(weights_by_type)}


def _local_parts(path: Path) -> list[Path]:
    parts = [path.with_name(name) for name in part_names(path.name)]
    if not path.is_file():
        raise UsageError(f"there is no file {path}. Give a path, or USER/REPOSITORY/FILE.gguf for one on the hub.")
    for part in parts:
        if not part.is_file():
            raise UsageError(f"{path.name} is one of {len(parts)} parts, and {part} is missing. Put them all there.")
    return parts


def _downloaded(repository: str, name: str, hub: HubOptions, revision: str | None) -> tuple[str | None, list[Path]]:
    """The commit, and the parts' paths. A branch is resolved once, so that all come from one commit."""
    parts = []
    for part in part_names(name):
        path = fetch(repository, part, hub, revision)
        if not path:
            raise UsageError(f"there is no file {repository}/{part}, here or on the hub. Check the name.")
        revision = path.parents[part.count("/")].name
        parts.append(path)
    return revision, parts
