"""Joining the job: this process's rank, device and process groups."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from outgrow import _torch, devices
from outgrow._torch import PrefixStore, Store
from outgrow.comm.failure import RankError, group_key, name_ranks
from outgrow.comm.launch import LAUNCHER_HAS_STORE, threads_per_rank
from outgrow.comm.stores import DEFAULT_TIMEOUT, open_store, private_store
from outgrow.comm.transports import CPU, Transports
from outgrow.errors import InputError
from outgrow.layout.grid import is_integer

_LONGEST_TIMEOUT = 365 * 86400.0  # longer ones overflow gloo's clock arithmetic
_generations = itertools.count()
_world: World | None = None


class World:
    """This process's place in the job. `group` is PyTorch's default group; a world of one may do without."""

    def __init__(self, timeout: float, *, owns_group: bool = False) -> None:
        self.group: Any = _default_group()
        self.rank = dist.get_rank() if self.group else 0
        self.size = dist.get_world_size() if self.group else 1
        self.owns_group = owns_group
        self.bytes_sent = 0
        self.communicators: dict[tuple[int, ...], Any] = {}
        self._groups: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}
        self.device = _own_device(self.rank, adopted=not owns_group)
        store = None
        if self.size > 1:
            store = _unused_part(_torch.get_default_store())
        self.transports = Transports(self.rank, self.size, self.device, store, self.process_group, timeout)

    def process_group(self, ranks: tuple[int, ...], backend: str | None = None) -> dist.ProcessGroup:
        """PyTorch's group over `ranks`, in their order. Only they take part in making it."""
        timeout = timedelta(seconds=self.transports.timeout)
        if self.group is None:
            dist.init_process_group(
                devices.process_group_backend(), store=private_store(), rank=0, world_size=1, timeout=timeout
            )
            self.group = _default_group()
            self.owns_group = True
        if backend is None and ranks == tuple(range(self.size)):
            return self.group  # type: ignore[no-any-return]
        if (ranks, backend) not in self._groups:
            # `new_group` names a group by how many came before it, and hangs where the members' histories differ.
            name = f"outgrow-{backend}-{group_key(ranks).decode()}"
            kind = dist.Backend(backend or dist.get_backend())
            store = _torch.get_default_store()
            # With a device bound, NCCL would split the default group, for which every rank would have to come.
            bound, self.group.bound_device_id = self.group.bound_device_id, None
            try:
                group, _ = _torch.new_process_group_helper(
                    len(ranks), ranks.index(self.rank), list(ranks), kind, store, name, timeout=timeout
                )
            finally:
                self.group.bound_device_id = bound
            _torch.distributed_world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
            self._groups[ranks, backend] = group
        return self._groups[ranks, backend]

    def set_timeout(self, timeout: float) -> None:
        """For the collectives here, and for raw ones on the groups made here. An adopted group keeps its own."""
        if timeout != self.transports.timeout:
            self.transports.timeout = timeout
            for group in [*self._groups.values(), *([self.group] if self.owns_group and self.group else [])]:
                _torch.set_pg_timeout(timedelta(seconds=timeout), group)

    def leave(self, error: BaseException | None = None) -> None:
        """Tell the other ranks that this one is gone, and why."""
        if os.getpid() != self.transports.pid:  # a forked child speaks for nobody
            return
        quiet = self.transports.close(error)
        if quiet and self.owns_group and self.group is _default_group():
            dist.destroy_process_group()
        self.group = None
        self._groups.clear()
        self.communicators.clear()


def init(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    host: str | None = None,
    port: int | None = None,
    timeout: float | None = None,
) -> None:
    """Join the job. Optional: the first use of anything distributed calls it.

    Adopts an existing `torch.distributed` group, else joins from the arguments or from `torchrun`'s variables, else
    is a world of one. `timeout` (600 seconds at first) bounds every wait for another rank; a later call may change it.
    """
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise InputError(f"init(): got timeout={timeout!r}. Pass a number of seconds above 0.")
    for name, value in (("rank", rank), ("world_size", world_size), ("port", port)):
        if value is not None and not is_integer(value):
            raise InputError(f"init(): got {name}={value!r}. Pass a whole number.")
    seconds = min(timeout or (_world.transports.timeout if _world else DEFAULT_TIMEOUT), _LONGEST_TIMEOUT)
    if _default_group() is None:
        _join(rank, world_size, host, port, seconds)
    else:
        if rank not in (None, dist.get_rank()) or world_size not in (None, dist.get_world_size()):
            raise InputError(
                f"init(): got rank={rank} and world_size={world_size}, but this process is already "
                f"rank {dist.get_rank()} of {dist.get_world_size()}. Call og.init() first, or without these arguments."
            )
        _enter(seconds)


def _join(rank: int | None, size: int | None, host: str | None, port: int | None, timeout: float) -> None:
    rank = _variable("RANK") if rank is None else rank
    size = _variable("WORLD_SIZE") if size is None else size
    if size in (None, 1) and not rank:
        _enter(timeout)
        return
    if size is None or rank is None or not 0 <= rank < size:
        raise InputError(f"init(): got rank={rank} and world_size={size}. Pass both, with 0 <= rank < world_size.")
    port = _variable("MASTER_PORT") if port is None else port
    if port is None or not 0 < port < 65536:
        raise InputError(
            f"init(): got port={port} for a world of {size}. Pass the port that rank 0 listens on, "
            "or start the ranks with og.spawn() or torchrun."
        )
    address = host or os.environ.get("MASTER_ADDR", "127.0.0.1")
    # torchrun and `spawn` serve the store on that port themselves.
    agent = os.environ.get(LAUNCHER_HAS_STORE) == "True" and port == _variable("MASTER_PORT")
    serve = rank == 0 and not agent
    join(lambda: open_store(address, port, serves=serve, world_size=size, timeout=timeout), rank, size, timeout)


def join(connect: Callable[[], Store], rank: int, size: int, timeout: float) -> None:
    """Make the default process group through the store that `connect` opens, and meet every other rank."""
    devices.interface_for(_own_device(rank, adopted=False)).make_current()
    _share_cores()
    patience = timedelta(seconds=timeout)
    store = None
    try:
        store = _unused_part(connect())
        store.set(f"here/{rank}", "")
        store.wait([f"here/{peer}" for peer in range(size)], patience)
        dist.init_process_group(
            devices.process_group_backend(), store=store, rank=rank, world_size=size, timeout=patience
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        with suppress(RuntimeError):
            if store is not None and (absent := [peer for peer in range(size) if not store.check([f"here/{peer}"])]):
                cause = f"{name_ranks(absent)} did not come within {timeout:g} s"
        raise RankError(
            f"init(): rank {rank} could not join a world of {size}: {cause}. "
            "Check that every rank is started, with the same host and a port that is free on rank 0."
        ) from error
    _enter(timeout, owns_group=True).transports.meet_all()


def _enter(timeout: float, *, owns_group: bool = False) -> World:
    global _world
    if _world is None:
        atexit.register(lambda: leave(getattr(sys, "last_value", None)))
    elif _world.group is not _default_group():
        _world.leave()
    else:
        _world.set_timeout(timeout)
        return _world
    _world = World(timeout, owns_group=owns_group)
    return _world


def leave(error: BaseException | None = None) -> None:
    if _world is not None:
        _world.leave(error)


def abort(error: BaseException) -> None:
    """End this rank's collectives for good, so that the others raise `error`'s cause even if this one lives on.

    Ranks of this host learn of it at once, and the others when this one exits or at their timeout.
    """
    if _world is not None and _world.size > 1:
        _world.transports.abort(error)


def world() -> World:
    group = _default_group()
    # A rank that has destroyed its group on the way out still knows its place, and does not join again by itself.
    if _world is None or (_world.group is not group and (group is not None or _world.size == 1)):
        init()
    assert _world is not None
    return _world


def rank() -> int:
    """This process's rank in the job."""
    return world().rank


def world_size() -> int:
    """The number of ranks in the job."""
    return world().size


def is_local(peer: int) -> bool:
    """Whether rank `peer` is on this host."""
    return world().transports.is_local(peer)


def local_world_size() -> int:
    """The number of ranks on this host, this one included."""
    return sum(map(is_local, range(world_size())))


def timeout() -> float:
    """How many seconds a wait for another rank may take."""
    return world().transports.timeout


def device() -> torch.device:
    """This rank's GPU where it has one, else the CPU."""
    return world().device


def _unused_part(store: Store) -> Store:
    """Fresh keys in `store`, which can outlive a process group, and under torchrun a restart of the ranks."""
    return PrefixStore(f"outgrow/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}", store)


def _default_group() -> object:
    return dist.group.WORLD


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InputError(f"init(): the variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None


def _own_device(rank: int, *, adopted: bool) -> torch.device:
    if adopted and (chosen := devices.gpu_in_use()) is not None:
        return chosen
    gpus = devices.gpus()
    index = _variable("LOCAL_RANK")
    if index is None:
        index = rank % max(len(gpus), 1)
    return gpus[index] if index < len(gpus) else CPU


def _share_cores() -> None:
    """Give each local rank its part of the cores, unless the user chose. torchrun's stand-in value is 1."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    local = _variable("LOCAL_WORLD_SIZE") or 1
    if local > 1 and (chosen is None or (chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ)):
        torch.set_num_threads(threads_per_rank(local))
