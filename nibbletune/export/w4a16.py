"""--compressed_tensors w4a16: the export's linear layers as 4-bit integers, in the layout that vLLM and SGLang serve.

The merged model is written and checked as ever. Only at the end do these weights take its place.
"""

import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.export import shards
from nibbletune.export.calibration.quantizer import QuantizedWeights, Wanted
from nibbletune.export.job import ExportJob
from nibbletune.export.server_files import Checks, FileEntry, ServerFiles
from nibbletune.export.streaming import StreamedModel
from nibbletune.formats import grids, grouped
from nibbletune.formats.checkpoints.compressed_tensors import METHOD, PACKED
from nibbletune.formats.codec import Encoded
from nibbletune.formats.grids import Grid, GridFormat
from nibbletune.formats.precision import Precision
from nibbletune.io import bars, console, files
from nibbletune.io.errors import UsageError

KIND = "w4a16"
BYTES_PER_WEIGHT = 1.5  # Of disk, while it is written.
_GROUP_SIZES = (128, 64, 32)  # Those that the servers' fast kernels take.
_ZERO = 8
_WEIGHT_FILES = "model*.safetensors*"


@dataclass(frozen=True)
class SymmetricGroups(GridFormat):
    """Codes from -8 to 7, with a positive scale for each group."""

    size: int
    dtype: torch.dtype  # Of the scales.

    @property
    def group_size(self) -> int:
        return self.size

    @property
    def highest_code(self) -> int:
        return 15

    def fit(self, weight: Tensor, importance: Tensor | None) -> Encoded:
        return {"scales": grids.centred_steps(weight, importance, self.size, _ZERO, is_signed=False).to(self.dtype)}

    def grid(self, encoded: Encoded) -> Grid:
        steps = encoded["scales"].float()
        return Grid(steps, steps * -_ZERO)

    def pack(self, codes: Tensor) -> Encoded:
        return {"codes": grouped.pack(codes)}


class W4A16(ServerFiles):
    """The embedding, the head, experts' gates, recurrent layers and towers stay unquantized, as servers expect."""

    def __init__(self, job: ExportJob, folder: Path) -> None:
        self.job = job
        self.folder = folder
        self.staging = folder / KIND
        self.names = _quantizable(job.model.weights, job.dtype)
        self.format = SymmetricGroups(_group_size(job.model.weights, self.names), job.dtype)

    @property
    def needs_calibration(self) -> bool:
        return True

    def wanted(self, merged: FrozenWeights) -> list[Wanted]:
        return [Wanted(name, self.format) for name in self.names]

    def write(self, merged: FrozenWeights | None, quantized: QuantizedWeights) -> None:
        assert merged
        console.say(f"Writing the weights as {KIND}")
        small_files = [path for path in self.folder.iterdir() if path.suffix in (".json", ".py")]
        self.staging.mkdir()
        for path in small_files:
            if not path.match(_WEIGHT_FILES):
                shutil.copy(path, self.staging)
        config = files.read_json(self.folder / "config.json")
        files.write_json(self.staging / "config.json", config | {"quantization_config": self._settings(merged)})
        shards.write(self._stored_tensors(merged, quantized), self.staging)

    def entries(self, merged: FrozenWeights | None, checks: Checks | None) -> list[FileEntry]:
        """After this, the export's folder has these weights and not the merged ones."""
        job = self.job
        size = sum(path.stat().st_size for path in self.staging.glob(_WEIGHT_FILES))
        entry: FileEntry = {"type": KIND, "file": f"{KIND} safetensors", "bytes": size}
        if checks:
            console.say(f"Measuring {KIND}")
            source = ModelSource(Repository(str(self.staging), job.adapter.hub), job.source.view)
            model = StreamedModel.of(FrozenWeights(source, Precision()), job.device)
            entry |= checks.distances(KIND, model, is_lossy=True) | checks.scores_without_server(self.staging)
        for path in list(self.folder.glob(_WEIGHT_FILES)):
            path.unlink()
        for path in list(self.staging.iterdir()):
            path.replace(self.folder / path.name)
        self.staging.rmdir()
        return [entry]

    def serving_commands(self) -> dict[str, str]:
        folder = self.job.destination.output_dir
        return {
            "vLLM": shlex.join(["vllm", "serve", folder]),
            "SGLang": shlex.join(["python", "-m", "sglang.launch_server", "--model-path", folder]),
        }

    def _settings(self, merged: FrozenWeights) -> dict[str, Any]:
        anatomy = merged.anatomy
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": self.format.size}
        left_out = [anatomy.head, *(name for name in anatomy.linears if f"{name}.weight" not in self.names)]
        routers = {
            name.removesuffix(".weight") for name in anatomy.shapes if name.endswith((".gate.weight", ".router.weight"))
        }
        # Servers have names of their own for what stands above a multimodal model's parts.
        towers = [rf"re:(.*\.)?{re.escape(tower.rpartition('.')[2])}\..*" for tower in anatomy.towers]
        unused = [key.removesuffix(".weight") for key in merged.stored.passthrough() if key.endswith(".weight")]
        outside_towers = [name for name in unused if not any(re.match(tower[3:], name) for tower in towers)]
        return {
            "quant_method": METHOD,
            "format": PACKED,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": PACKED}},
            "ignore": sorted({*left_out, *routers, *towers, *outside_towers}),
        }

    def _stored_tensors(self, merged: FrozenWeights, quantized: QuantizedWeights) -> Iterator[tuple[str, Tensor]]:
        stored = merged.stored
        remaining = dict.fromkeys(stored.keys())
        for name in bars.over(self.names, f"Writing {KIND}"):
            origin = stored.origins[name]
            keys = origin.expert_matrices() or list(origin.stored)
            encoded = quantized.get(name, self.format)
            pieces = (encoded[field].chunk(len(keys)) for field in ("codes", "scales"))
            for key, codes, scales in zip(keys, *pieces, strict=True):
                del remaining[key]
                yield f"{key}_packed", codes.view(torch.int32)
                yield f"{key}_scale", scales
                yield f"{key}_shape", torch.tensor([len(codes), 2 * codes.shape[1]])
        for key in remaining:
            yield key, stored.read_stored(key)["weight"]


def _quantizable(weights: FrozenWeights, dtype: torch.dtype) -> list[str]:
    anatomy = weights.anatomy
    scopes = tuple(f"{layer}." for layer in anatomy.layers)
    mixers = tuple(f"{mixer}." for mixer in anatomy.mixers)
    names = [name for name in anatomy.quantizable(dtype, with_experts=True) if name.startswith(scopes)]
    names = [name for name in names if not name.startswith(mixers) and not name.endswith("shared_expert_gate.weight")]
    for name in names:
        origin = weights.stored.origins[name]
        is_a_plain_matrix = origin.converter is None and name not in (*anatomy.stacks, *anatomy.transposed)
        if not is_a_plain_matrix and not origin.expert_matrices():
            raise UsageError(
                f"{KIND} has a place only for linear layers that are stored one by one, and {name} is not. "
                "Export without --compressed_tensors."
            )
    return names


def _group_size(weights: FrozenWeights, names: list[str]) -> int:
    """The largest that divides every width."""
    widths = {weights.matrix_shape(name)[1] for name in names}
    for size in _GROUP_SIZES:
        if widths and not any(width % size for width in widths):
            return size
    raise UsageError(
        f"{KIND} needs linear layers whose widths divide by {_GROUP_SIZES[-1]}, and this model's are {sorted(widths)}. "
        "Export without --compressed_tensors."
    )
