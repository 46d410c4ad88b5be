"""Quiet libraries that fetch no code and report nothing home, for as long as a script runs."""

import atexit
import csv
import gc
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nibbletune.io import console


@contextmanager
def prepared(verbose: bool) -> Iterator[None]:
    """Set the libraries up for a block, and put their global settings back afterwards.

    Enter it before the first import of torch and transformers.
    """
    _set_environment_defaults()
    with warnings.catch_warnings(), ExitStack() as restore:
        if not verbose:
            warnings.simplefilter("ignore")
            restore.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
        if "torch" not in sys.modules:
            restore.enter_context(_imported_without_collecting())
        import_bitsandbytes()
        restore.enter_context(torch_settings_restored())
        restore.callback(csv.field_size_limit, csv.field_size_limit())
        yield


@contextmanager
def _imported_without_collecting() -> Iterator[None]:
    """Import the libraries, and hide their million objects from the garbage collector, which takes seconds on them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_bitsandbytes()
        import peft  # noqa: F401 - it imports most of transformers.
    finally:
        if was_enabled:
            gc.enable()
    gc.freeze()
    atexit.register(gc.freeze)  # Python would walk them several times more as it ends.
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def torch_settings_restored() -> Iterator[None]:
    import torch._dynamo

    with ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(devices=[]))  # Reading a GPU's state would start CUDA on it.
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        restore.callback(setattr, torch._dynamo.config, "recompile_limit", torch._dynamo.config.recompile_limit)
        yield


def _set_environment_defaults() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Packs differ in length at every step. WSL's driver cannot map memory as expandable segments need.
    is_wsl = "microsoft" in platform.release().lower()
    if not is_wsl and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # On a CPU, a new large tensor then costs far fewer page faults.
    # oneDNN and torch's wrapper of it would keep 1,024 kernels, of half a MiB each. Every batch size has its own.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    if not (sys.stderr.isatty() and console.is_first_rank()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def import_bitsandbytes() -> None:
    """Import it with `kernels` hidden. With that package, on some CPUs, it downloads and runs a kernel from the hub."""
    if "bitsandbytes" not in sys.modules and "kernels" not in sys.modules:
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            import bitsandbytes  # noqa: F401
        finally:
            del sys.modules["kernels"]
