"""The processes of a job. One code path serves NCCL on GPUs and gloo on CPUs, and a single process too."""

import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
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
from nibbletune.formats.precision import native_dtype
from nibbletune.io.errors import RESUMING, Failure, Stopped, UsageError, brief

Key = TypeVar("Key")
Value = TypeVar("Value")


class World:
    """This process's place among the ranks: its devices, and the collectives that all ranks call together.

    Creating one joins the other ranks. Leaving its `with` block ends the job with them, or tells them of a fault.
    """

    machine: Machine | None = None  # That of --plan_for. None for the one that this runs on.

    def __init__(self, timeout: float, split_layers: bool) -> None:
        self.rank = 0
        self.size = int(os.environ.get("WORLD_SIZE", "1"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.timeout = timedelta(seconds=timeout)
        self.device = default_device(None if split_layers else self.local_size)
        self._peers: Peers | None = None
        if self.size > 1:
            # Each wait in there has the timeout too, but only as long as the first node answers.
            with deadline(2 * timeout, Failure("the first node fell silent as the ranks met. Start the job again.")):
                heartbeat_store = self._join()
            self._peers = Peers(heartbeat_store, self.rank, self.size, timeout)
        self.devices = [self.device]
        if split_layers and torch.cuda.device_count() > 1:
            self.devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        self.is_main = self.rank == 0
        self.watchdog = Watchdog(self._peers, self.is_main, timeout)

    def _join(self) -> Any:
        """Meet the other ranks. Returns a connection to the launcher's store that only the heartbeat uses."""
        self._check_launch()
        if torch.cuda.is_available():
            network.avoid_broken_transports()
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=self.timeout))
            attempt = _name_attempt(store, rank, size, self.timeout)
            self._make_process_groups(dist.PrefixStore(attempt, store), rank, size)
            connection = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=self.timeout)
        except (RuntimeError, OSError) as error:
            raise Failure(
                f"the ranks could not reach each other: {brief(error)} Check the launcher's address, or name the "
                "network interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            ) from error
        return dist.PrefixStore(attempt, connection)

    def _check_launch(self) -> None:
        if torch.cuda.is_available() and self.local_size > torch.cuda.device_count():
            raise UsageError(
                f"this node has {torch.cuda.device_count()} GPUs for {self.local_size} ranks. Start one a GPU."
            )
        if "MASTER_ADDR" not in os.environ:
            raise UsageError(f"WORLD_SIZE is {self.size}, but no launcher set the rest. Use torchrun, or unset it.")

    def _make_process_groups(self, store: Any, rank: int, size: int) -> None:
        """The default group, for tensors, and a patient one, for Python's objects."""
        on_gpu = torch.cuda.is_available()
        backend = "nccl" if on_gpu else "gloo"
        network.choose_interface(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=self.timeout)
        self.rank = rank
        self.device = PartialState(cpu=not on_gpu).device  # It pins this rank to its GPU.
        PartialState._reset_state()
        self._patient_group: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        # Downloading, tokenizing and loading may take any time. There, only the heartbeat judges a peer.
        self._patient_group.set_timeout(timedelta(days=7))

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
            return
        earlier_failure = self._peers.report(fault)
        if earlier_failure:
            raise earlier_failure from None
        if _is_lost_contact(fault):
            raise Failure(f"lost contact with another rank ({brief(fault)}); {RESUMING}") from None

    @cached_property
    def native_dtype(self) -> torch.dtype:
        """The fastest type that every rank's device has."""
        natives = set(self.all_gather(native_dtype(self.device)))
        return next(dtype for dtype in (torch.float32, torch.float16, torch.bfloat16) if dtype in natives)

    def free_memory(self) -> float:
        """The free bytes of the device that has the fewest, on any rank."""
        on_this_rank = min(allocator.available(device, self.local_size) for device in self.devices)
        return min(self.all_gather(on_this_rank))

    def free_host_memory(self) -> float:
        """A rank's share of its node's free bytes, on the rank that has the fewest."""
        return min(self.all_gather(allocator.available(torch.device("cpu"), self.local_size)))

    def all_gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._patient_group)
        return values

    def merge(self, entries: dict[Key, Value]) -> dict[Key, Value]:
        """All ranks' entries. Where several have one, the lowest rank's counts."""
        merged: dict[Key, Value] = {}
        for rank_entries in reversed(self.all_gather(entries)):
            merged.update(rank_entries)
        return merged

    def barrier(self) -> None:
        self.all_gather(None)

    def from_main(self, compute: Callable[[], Value]) -> Value:
        """Call `compute` on the first rank, and return its result on all.

        Only the first rank touches the run folder, so nodes need share no disk.
        """
        box: list[Any] = [compute() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._patient_group)
        return box[0]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce(torch.tensor(float(flag), device=self.device)))


def _is_lost_contact(fault: BaseException) -> bool:
    return isinstance(fault, RuntimeError) and (isinstance(fault, dist.DistError) or "gloo" in str(fault).lower())


def _name_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A new prefix for this job's keys. torchrun's store outlives a restart, and its old addresses would hang gloo.

    Every rank makes up a name, and rank 0 answers under that name, so no answer can be an old one.
    """
    name = uuid.uuid4().hex
    if rank != 0:
        store.set(f"hello{rank}", name)
        attempt = store.get(f"answer{name}").decode()
        store.add(f"joined{attempt}", 1)
        return attempt

    attempt = name
    give_up_at = time.monotonic() + timeout.total_seconds()
    while store.add(f"joined{attempt}", 0) < size - 1:
        if time.monotonic() > give_up_at:
            raise Failure("not every rank started within --ddp_timeout. Look at the other nodes' output.")
        for other in range(1, size):
            if store.check([f"hello{other}"]):
                their_name = store.get(f"hello{other}").decode()
                store.set(f"answer{their_name}", attempt)
        time.sleep(0.05)
    return attempt
