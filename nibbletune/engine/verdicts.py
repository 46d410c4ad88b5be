"""What a check has found, kept in the cache for as long as the model, the device, our code and the libraries stay."""

import functools
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from nibbletune.engine.policy import Policy
from nibbletune.io import files

_PACKAGE = Path(__file__).parents[1]


class KeptVerdict:
    """One check's verdict on one model. A cache that cannot be read or written only costs the check's time."""

    def __init__(self, policy: Policy, *question: Any) -> None:
        """`question` names the check, and all else that its verdict depends on."""
        model = policy.model
        self._hub = model.source.repository.hub
        adapter = model.lora_config.to_dict() if model.lora_config else {}
        adapter = {name: sorted(value) if isinstance(value, set) else value for name, value in adapter.items()}
        code = [files.checksum(path) for path in sorted(_PACKAGE.rglob("*.py"))]
        the_model = [model.source.name, model.weights.identity(), model.precision, adapter]
        device_count = len({parameter.device for parameter in model.module.parameters()})
        placement = [_device(policy.device), device_count, isinstance(model.module, FSDPModule)]
        self._name = files.digest(question, the_model, placement, code, _libraries())

    def read(self) -> Any:
        """None if there is none. A repository's own code may have changed, so its model has none."""
        with suppress(OSError, ValueError):
            return None if self._hub.trust_remote_code else json.loads(self._path().read_bytes())

    def keep(self, verdict: Any) -> None:
        with suppress(OSError):
            self._path().write_text(json.dumps(verdict))

    def _path(self) -> Path:
        return files.cache_folder(self._hub.cache_dir) / f"{self._name}.verdict"


@functools.cache
def _libraries() -> list[str]:
    """All that is installed, since a package's mere presence can change which kernel runs.

    These folders' names have the versions. `importlib.metadata` would parse each package's whole description for them.
    """
    return sorted(folder.name for entry in sys.path for folder in Path(entry).glob("*.*-info"))


def _device(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device), str(torch.version.cuda), torch.get_float32_matmul_precision()]
    return [str(torch.cpu.get_capabilities()), torch.backends.cpu.get_cpu_capability()]
