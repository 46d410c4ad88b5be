"""The device to compute on. An NVIDIA card that torch cannot use is an error, never a silent run on the CPU."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

from nibbletune.io.errors import UsageError, brief

_ON_THE_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."
_DRIVER_FOR_CUDA_12 = 525
_DRIVER_FOR_CUDA_13 = 580
# Compute capabilities.
_OLDEST_IN_CUDA_13 = (7, 5)
_NEWEST_IN_CUDA_12_6 = (9, 0)


class Card(NamedTuple):
    """An NVIDIA GPU, as far as the choice of a torch build depends on it."""

    name: str
    capability: tuple[int, int]
    driver: int | None  # Its major version.


def default_device(cards: int | None = 1) -> torch.device:
    """The current GPU, or the CPU if there is none. `cards` is how many this node will use, and None is all."""
    if not torch.cuda.is_available():
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            _refuse_unreachable_card()
        return torch.device("cpu")
    for index in range(torch.cuda.device_count())[:cards]:
        _refuse_card_without_kernels(index)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and ours change with every micro-batch.
    return torch.device("cuda", torch.cuda.current_device())


def _refuse_unreachable_card() -> None:
    try:
        torch.cuda.init()
        reason = "it reports no device"
    except (AssertionError, RuntimeError) as error:
        reason = brief(error).partition(". ")[0].rstrip(".")
    card = _card_by_driver()
    if card or "too old" in reason:
        raise UsageError(
            f"torch {torch.__version__} cannot use this machine's {card.name if card else 'GPU'}: {reason}. "
            f"{_remedy(card)} {_ON_THE_CPU}"
        )


def _refuse_card_without_kernels(index: int) -> None:
    capability = torch.cuda.get_device_capability(index)
    if not _has_kernels_for(capability):
        major, minor = capability
        card = Card(torch.cuda.get_device_name(index), capability, None)
        raise UsageError(
            f"torch {torch.__version__} has no kernels for GPU {index}, the {card.name} of compute capability "
            f"{major}.{minor}. {_remedy(card)} Or leave it out of CUDA_VISIBLE_DEVICES; an empty one means the CPU."
        )


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on all later cards."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # This build does not say.
        return True
    for kind, major, minor in targets:
        is_ptx = kind == "compute"
        is_same_generation = int(major) == capability[0]
        if (int(major), int(minor)) <= capability and (is_ptx or is_same_generation):
            return True
    return False


def _card_by_driver() -> Card | None:
    """The first card that the driver's own tool lists. A CPU build of torch knows of no card."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        name, capability, driver = listed.splitlines()[0].rsplit(", ", 2)
        major, minor = map(int, capability.split("."))
        return Card(name, (major, minor), int(driver.partition(".")[0]))
    except FileNotFoundError:
        return None
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        # The tool is installed on machines with no card too, and fails where the driver is broken or very old.
        return Card("GPU", (0, 0), 0) if os.access("/dev/nvidia0", os.R_OK) else None


def _remedy(card: Card | None) -> str:
    """What to install. With no card, all that is known is that the driver is too old for this build."""
    build = "cu126"
    if card:
        driver = _DRIVER_FOR_CUDA_13 if card.driver is None else card.driver
        needed = _DRIVER_FOR_CUDA_13 if card.capability > _NEWEST_IN_CUDA_12_6 else _DRIVER_FOR_CUDA_12
        if driver < needed:
            return f"Install a working NVIDIA driver, of version {needed} or later."
        if driver >= _DRIVER_FOR_CUDA_13 and card.capability >= _OLDEST_IN_CUDA_13:
            build = "cu130"
    wheel = f"{torch.__version__.partition('+')[0]}+{build}"
    if wheel == torch.__version__:
        return "That is the right build for it, so check the driver and CUDA_VISIBLE_DEVICES."
    return f"Run `pip install torch=={wheel} --index-url https://download.pytorch.org/whl/{build}`."
