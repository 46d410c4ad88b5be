"""How much memory a device has and has used, and how a run saves it."""

import ctypes
import gc
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from nibbletune.io.errors import UsageError

USABLE_SHARE = 0.92  # Of the free memory, since estimates are not exact. --max_memory is taken as given.
_GROWTH_BETWEEN_TRIMS = 1.05
_TRIM_THRESHOLD = -1  # From malloc.h, as is the next.
_MMAP_THRESHOLD = -3
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_MOST_GIB = 2**20  # A larger number with no unit is in bytes.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))
# Only torch's own allocator raises OutOfMemoryError. cuBLAS says NOT_INITIALIZED when it has no room for its handle.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED")


class _Thresholds(NamedTuple):
    """glibc's, in bytes."""

    mmap: int  # A larger block gets fresh pages, which go back to the system when it is freed.
    trim: int  # So much may lie unused at the end of the heap.


_NEVER = 2**31 - 1
_NO_REUSE = _Thresholds(mmap=1 << 20, trim=64 << 20)
_GLIBCS_OWN = _Thresholds(mmap=32 << 20, trim=64 << 20)  # They cannot be read. This is where its own tuning ends.
_thresholds = ContextVar("thresholds", default=_GLIBCS_OWN)


def parse_size(text: str) -> int:
    """A size in bytes. 24GiB, 24GB, 24G and 24 all mean GiB, as on the box of a graphics card."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])i?)?(b?)", text.strip().lower())
    if not match:
        raise UsageError(f"--max_memory takes a size such as 24GiB or 8000MiB, not {text!r}.")
    digits, prefix, says_bytes = match.groups()
    number = float(digits)
    if prefix:
        return int(number * _UNITS[prefix])
    if says_bytes or number > _MOST_GIB:
        return int(number)
    return int(number * _UNITS["g"])


def available(device: torch.device, ranks_on_node: int, cgroup: Path = _CGROUP) -> int:
    """What this process could have in all, counting what it has now."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return free_in_host(cgroup) // ranks_on_node + psutil.Process().memory_info().rss


def free_in_host(cgroup: Path = _CGROUP) -> int:
    """What the machine has free, or a container that has less."""
    free = psutil.virtual_memory().available
    for limit, statistics in _CGROUP_FILES:
        if not (cgroup / limit).is_file():
            continue
        allowed = (cgroup / limit).read_text().strip()
        if allowed.isdigit():
            used = re.search(r"^(?:anon|total_rss) (\d+)", (cgroup / statistics).read_text(), re.MULTILINE)
            free = min(free, int(allowed) - (int(used[1]) if used else 0))
    return free


def peak(devices: list[torch.device]) -> int:
    """The most bytes that were in use at once: on the fullest GPU, or by this process."""
    if devices[0].type == "cuda":
        return max(torch.cuda.max_memory_allocated(device) for device in devices)
    if sys.platform == "linux":  # ru_maxrss would start at the peak of the process that launched us.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_between_runs(devices: list[torch.device]) -> None:
    """Between two runs in one process: free the first's model, and forget its peak."""
    gc.collect()
    return_freed_memory()
    for device in devices:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.


def fits(function: Callable[..., object], *arguments: Any) -> bool:
    """Call it. False if memory ran out."""
    try:
        function(*arguments)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            return False
        raise
    return True


@contextmanager
def tuned_allocator(largest_reused_bytes: int = 32 << 20) -> Iterator[None]:
    """Have glibc keep freed tensors up to this size for reuse, which saves page faults and leaves holes in the heap."""
    with _malloc_thresholds(_Thresholds(largest_reused_bytes, _NEVER) if largest_reused_bytes else _NO_REUSE):
        yield


def reusing_at_least(size: int) -> AbstractContextManager[None]:
    """Within `tuned_allocator`, for a block that makes and frees many tensors of up to this size."""
    thresholds = _thresholds.get()
    return _malloc_thresholds(thresholds._replace(mmap=max(thresholds.mmap, 2 * size)))


@contextmanager
def _malloc_thresholds(thresholds: _Thresholds) -> Iterator[None]:
    token = _thresholds.set(thresholds)
    _apply_thresholds()
    try:
        yield
    finally:
        _thresholds.reset(token)
        _apply_thresholds()


def _apply_thresholds() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_MMAP_THRESHOLD, _thresholds.get().mmap)
        libc.mallopt(_TRIM_THRESHOLD, _thresholds.get().trim)


def return_freed_memory() -> None:
    trim_heap()
    torch.cuda.empty_cache()
    return_pinned_memory()


def trim_heap() -> None:
    """Give the system the pages of the holes in glibc's heap."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class HeapLimit:
    """Over a run, holes spread the heap over ever more pages. This trims it when the process has passed a limit."""

    def __init__(self, resident_bytes: float) -> None:
        self._limit = resident_bytes
        self._was_trimmed = False

    def after_step(self) -> None:
        resident = psutil.Process().memory_info().rss
        # The step after a trim shows the least that a step needs. A lower limit would trim after every step.
        if self._was_trimmed:
            self._limit = max(self._limit, resident * _GROWTH_BETWEEN_TRIMS)
        self._was_trimmed = resident > self._limit
        if self._was_trimmed:
            trim_heap()


def return_pinned_memory() -> None:
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()
