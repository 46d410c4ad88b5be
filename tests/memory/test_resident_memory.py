"""What a run costs in a CPU's resident memory, beyond its tensors."""

import platform
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import tiny
import torch
from torch import nn

from nibbletune.devices import allocator
from nibbletune.sampling import cpu_products
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.prefill import KeysAndValues

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's heap.")

CPU = torch.device("cpu")
PRODUCTS_OF_MANY_SIZES = """
from nibbletune.cli import libraries

with libraries.prepared(verbose=False):
    import psutil, torch
    from nibbletune.sampling import cpu_products

    weight = torch.ones(1536, 576)
    for sizes in (range(1, 300), range(300, 700)):
        before = psutil.Process().memory_info().rss
        for rows in sizes:
            cpu_products.linear(torch.ones(rows, 576), weight)
    print(psutil.Process().memory_info().rss - before)
"""


def test_a_growing_cache_does_not_keep_the_pages_of_its_earlier_sizes():
    one_token = KeysAndValues(torch.zeros(3, 1, 64), torch.zeros(3, 1, 64))
    with allocator.tuned_allocator():
        allocator.reset_between_runs([CPU])
        before = psutil.Process().memory_info().rss
        if allocator.peak([CPU]) > 1.01 * before:
            pytest.skip("This kernel cannot forget an earlier peak.")
        cache = Cache(slots=32, longest=512, device=CPU)
        cache.make_room(1)
        for _ in range(30):
            cache.own_of(nn.Identity(), one_token)
        for tokens in range(512):
            cache.make_room(tokens)
        taken = allocator.peak([CPU]) - before
    assert taken == pytest.approx(32 * 512 * cache.footprint().per_token, rel=0.15)


@pytest.mark.parametrize("one_step", [70, 300])
def test_a_heap_that_creeps_is_trimmed_now_and_then_even_if_one_step_passes_the_limit(monkeypatch, one_step):
    steps, creep, limit = 100, 4, 100
    process = mock.Mock(rss=one_step - creep)
    trim = mock.Mock(side_effect=lambda: setattr(process, "rss", one_step - creep))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: process)
    monkeypatch.setattr(allocator, "trim_heap", trim)
    heap_limit = allocator.HeapLimit(limit)
    for _ in range(steps):
        process.rss += creep
        assert process.rss < 1.1 * max(limit, one_step)
        heap_limit.after_step()
    assert trim.call_count < steps / 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU's tensors are not in the heap.")
def test_a_run_holds_its_heap_to_its_estimate(run):
    with mock.patch.object(allocator, "HeapLimit", autospec=True) as heap_limit:
        run.finetune(max_steps=3, do_eval=False)
    heap_limit.assert_called_once_with(sum(tiny.read_json("run/run.json")["estimated_memory_bytes"].values()))
    assert heap_limit.return_value.after_step.call_count == 3


@pytest.mark.skipif(not cpu_products.are_available(torch.float32, CPU), reason="There is no oneDNN.")
def test_products_of_ever_new_sizes_take_no_more_memory(monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    printed = subprocess.check_output([sys.executable, "-c", PRODUCTS_OF_MANY_SIZES], cwd=tiny.ROOT)
    assert int(printed) < 64 << 20
