"""The processes of a job. One code path serves NCCL on GPUs and gloo on CPUs, and a single process too."""

import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from nibbletune.config.gpus import Machine
from nibbletune.devices import allocator
from nibbletune.devices.selection import default_device
from nibbletune.distributed import network
from nibbletune.distributed.peers import Peers
from nibbletune.distributed.watchdog import Watchdog, deadline
from nibbletune.formats.precision import default_dtype
from nibbletune.io.errors import RESUMING, Failure, Stopped, UsageError, brief

Value = TypeVar("Value")


class World:
    machine: Machine | None = None  # Unless it is this one.

    def __init__(self, timeout: float, split_layers: bool) -> None:
        self.rank, self.size = 0, int(os.environ.get("WORLD_SIZE", "1"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.timeout = timedelta(seconds=timeout)
        self.device, self._peers = default_device(None if split_layers else self.local_size), None
        if self.size > 1:
            # Each wait in there has the timeout too, but only as long as the first node answers.
            with deadline(2 * timeout, Failure("the first node fell silent as the ranks met. Start the job again.")):
                store = self._join(self.timeout)
            self._peers = Peers(store, self.rank, self.size, timeout)
        self.devices = [self.device]
        if split_layers and torch.cuda.device_count() > 1:
            self.devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        self.is_main = self.rank == 0
        self.watchdog = Watchdog(self._peers, self.is_main, timeout)

    def _join(self, timeout: timedelta) -> Any:
        if torch.cuda.is_available() and self.local_size > torch.cuda.device_count():
            raise UsageError(
                f"this node has {torch.cuda.device_count()} GPUs for {self.local_size} ranks. Start one a GPU."
            )
        if "MASTER_ADDR" not in os.environ:
            raise UsageError(f"WORLD_SIZE is {self.size}, but no launcher set the rest. Use torchrun, or unset it.")
        if torch.cuda.is_available():
            network.avoid_broken_transports()
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            attempt, on_gpu = _name_attempt(store, rank, size, timeout), torch.cuda.is_available()
            backend, store = "nccl" if on_gpu else "gloo", dist.PrefixStore(attempt, store)
            network.choose_interface(store, rank, size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
            self.rank, self.device = rank, PartialState(cpu=not on_gpu).device  # It pins this rank to its GPU.
            PartialState._reset_state()
            self._patient: Any = dist.new_group(backend="gloo", timeout=timeout)
            # Downloading, tokenizing and loading may take any time. There, only the heartbeat judges a peer.
            self._patient.set_timeout(timedelta(days=7))
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        except (RuntimeError, OSError) as error:
            raise Failure(
                f"the ranks could not reach each other: {brief(error)} Check the launcher's address, or name the "
                "network interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            ) from error
        return dist.PrefixStore(attempt, store)  # A connection of its own, for the heartbeat.

    def __enter__(self) -> "World":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        fault = None if isinstance(error, Stopped) else error  # A request to stop reaches all ranks in one step.
        if fault is None:
            self.barrier()
        self.watchdog.close()
        if not self._peers:
            return
        if fault is None:
            self.any(False)  # No rank leaves while another's watchdog still runs.
            dist.destroy_process_group()
        elif failure := self._peers.report(fault):
            raise failure from None
        elif isinstance(fault, RuntimeError) and (isinstance(fault, dist.DistError) or "gloo" in str(fault).lower()):
            raise Failure(f"lost contact with another rank ({brief(fault)}); {RESUMING}") from None

    def native_dtype(self) -> torch.dtype:
        return default_dtype(self.device)

    def free_memory(self) -> float:
        """A device's, on the rank that has the least."""
        return min(self.all_gather(min(allocator.available(device, self.local_size) for device in self.devices)))

    def free_host_memory(self) -> float:
        """A rank's share of its node's."""
        return min(self.all_gather(allocator.available(torch.device("cpu"), self.local_size)))

    def all_gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._patient)
        return values

    def merge(self, own: dict[int, Value]) -> dict[int, Value]:
        """All ranks' entries. Where several have one, the lowest rank's counts."""
        return {key: value for part in reversed(self.all_gather(own)) for key, value in part.items()}

    def barrier(self) -> None:
        self.all_gather(None)

    def from_main(self, compute: Callable[[], Value]) -> Value:
        """Only the first rank touches the run folder, so nodes need share no disk."""
        box: list[Any] = [compute() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._patient)
        return box[0]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce(torch.tensor(float(flag), device=self.device)))


def _name_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A new prefix for this job's keys. torchrun's store outlives a restart, and its old addresses would hang gloo.

    Every rank makes up a name, and rank 0 answers under that name, so no answer can be an old one.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"hello{rank}", own)
        attempt = store.get(f"answer{own}").decode()
        store.add(f"joined{attempt}", 1)
        return attempt
    give_up_at = time.monotonic() + timeout.total_seconds()
    while store.add(f"joined{own}", 0) < size - 1:
        if time.monotonic() > give_up_at:
            raise Failure("not every rank started within --ddp_timeout. Look at the other nodes' output.")
        for other in range(1, size):
            if store.check([f"hello{other}"]):
                store.set(f"answer{store.get(f'hello{other}').decode()}", own)
        time.sleep(0.05)
    return own
