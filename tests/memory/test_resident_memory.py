"""What a run costs in a CPU's resident memory, beyond its tensors."""

import subprocess
import sys
from unittest import mock

import psutil
import pytest
import tiny
import torch
from torch import nn

from nibbletune.devices import allocator
from nibbletune.sampling.cache import Cache
from nibbletune.sampling.prefill import KeysAndValues

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It is about glibc's heap.")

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
        cache = Cache(slots=32, longest=512, device=CPU)
        cache.make_room(1)
        for _ in range(30):
            cache.own_of(nn.Identity(), one_token)
        for tokens in range(512):
            cache.make_room(tokens)
        taken = allocator.peak([CPU]) - before
    assert taken == pytest.approx(32 * 512 * cache.footprint().per_token, rel=0.15)


@pytest.mark.parametrize(("after_a_trim", "trims"), [(70, 10), (300, 20)])
def test_a_heap_that_creeps_is_trimmed_now_and_then_even_if_a_step_passes_the_limit(monkeypatch, after_a_trim, trims):
    process = mock.Mock(rss=after_a_trim - 4)
    trim = mock.Mock(side_effect=lambda: setattr(process, "rss", after_a_trim - 4))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: process)
    monkeypatch.setattr(allocator, "trim_heap", trim)
    limit = allocator.HeapLimit(100)
    for _ in range(97):
        process.rss += 4
        assert process.rss < 1.1 * max(100, after_a_trim)
        limit.after_step()
    assert trim.call_count == trims


def test_products_of_ever_new_sizes_take_no_more_memory():
    printed = subprocess.check_output([sys.executable, "-c", PRODUCTS_OF_MANY_SIZES], cwd=tiny.ROOT)
    assert int(printed) < 64 << 20
