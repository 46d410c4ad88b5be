"""Two nodes whose host names resolve to loopback, as Debian's and Ubuntu's do, in network namespaces of their own."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import processes
import pytest
import tiny
from processes import Launched, Ranks

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def nodes():
    """For each node, the start of a command that runs there. The first knows itself, as `head`, by loopback."""
    names = [f"nibbletune{os.getpid()}-{number}" for number in range(2)]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or not ip(f"netns add {name}"):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        assert ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        starts = []
        for name, address, head in zip(names, ADDRESSES, ("127.0.1.1", ADDRESSES[0]), strict=True):
            for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                assert ip(f"-n {name} {line}")
            hosts = Path(name).absolute()
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {os.uname().nodename}\n{head} head\n")
            starts.append(
                ["ip", "netns", "exec", name, "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "-"]
            )
        yield starts


@pytest.mark.exhaustive
def test_nodes_that_know_themselves_as_loopback_train_together(run, nodes):
    flags = tiny.as_flags({"base_model": run.model, "data_path": run.data, "max_steps": 2, "ddp_timeout": 60})
    with ExitStack() as stack:
        jobs = []
        for rank, start in enumerate(nodes):
            launcher = [*processes.TORCHRUN, "--nnodes=2", f"--node_rank={rank}", "--master_addr=head"]
            jobs.append(stack.enter_context(Launched([*start, *launcher, processes.FINETUNE, *flags], f"node{rank}")))
        outputs = [job.end() for job in jobs]
    assert "world size 2" in outputs[0] and "step 2/2" in outputs[0]


def never_join_the_side_group(rank):
    import time

    import torch.distributed

    if rank == 1:
        torch.distributed.new_group = lambda *args, **kwargs: time.sleep(1000)


def test_the_wait_for_the_side_group_is_bounded(run):
    options = {"base_model": run.model, "data_path": run.data, "ddp_timeout": 5}
    with Ranks(2, options, never_join_the_side_group) as ranks:
        assert "could not reach each other" in ranks.end(1)
