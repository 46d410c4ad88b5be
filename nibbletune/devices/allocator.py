"""How much memory a device has and has used, and how a run saves it."""

import ctypes
import gc
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from nibbletune.io.errors import UsageError

USABLE_SHARE = 0.92  # Of the free memory, since estimates are not exact. --max_memory is taken as given.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))
# Only torch's own allocator raises OutOfMemoryError. cuBLAS says NOT_INITIALIZED when it has no room for its handle.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED")


def parse_size(text: str) -> int:
    """24GiB, 24GB, 24G and 24 all mean GiB, as on the box of a graphics card."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])i?)?(b?)", text.strip().lower())
    if not match:
        raise UsageError(f"--max_memory takes a size such as 24GiB or 8000MiB, not {text!r}.")
    unit = match[2] or ("b" if match[3] or float(match[1]) > 2**20 else "g")
    return int(float(match[1]) * 1024 ** "bkmgt".index(unit))


def available(device: torch.device, ranks_on_node: int, cgroup: Path = _CGROUP) -> int:
    """What this process could have in all, counting what it has now."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return free_in_host(cgroup) // ranks_on_node + psutil.Process().memory_info().rss


def free_in_host(cgroup: Path = _CGROUP) -> int:
    """What the machine has free, or a container that has less."""
    free = psutil.virtual_memory().available
    for limit, statistics in _CGROUP_FILES:
        if (cgroup / limit).is_file() and (allowed := (cgroup / limit).read_text().strip()).isdigit():
            used = re.search(r"^(?:anon|total_rss) (\d+)", (cgroup / statistics).read_text(), re.MULTILINE)
            free = min(free, int(allowed) - (int(used[1]) if used else 0))
    return free


def peak(devices: list[torch.device]) -> int:
    if devices[0].type == "cuda":
        return max(torch.cuda.max_memory_allocated(device) for device in devices)
    if sys.platform == "linux":  # ru_maxrss would start at the peak of the process that launched us.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def start_afresh(devices: list[torch.device]) -> None:
    """Between two runs in one process: free the first's model, and forget its peak."""
    gc.collect()
    return_freed_memory()
    for device in devices:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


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
def tuned_allocator(largest_kept: int) -> Iterator[None]:
    """glibc keeps freed tensors up to this size for reuse, which saves page faults and leaves holes in the heap."""

    def set_thresholds(mmap: int, trim: int) -> None:
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_MMAP_THRESHOLD, mmap)
            mallopt(_TRIM_THRESHOLD, trim)

    if largest_kept:
        set_thresholds(largest_kept, 2**31 - 1)
    else:
        set_thresholds(1 << 20, 64 << 20)
    try:
        yield
    finally:
        set_thresholds(32 << 20, 64 << 20)  # They cannot be read. These are where glibc's own tuning ends.


def return_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    torch.cuda.empty_cache()
    return_pinned_memory()


def return_pinned_memory() -> None:
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()
