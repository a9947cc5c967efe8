"""The ranks that do one job, and how they agree: on values, and on whether a piece of work has failed."""

from __future__ import annotations

import contextlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import torch

from outgrow.comm.collectives import communicator
from outgrow.comm.failure import RankError
from outgrow.comm.world import is_local, rank
from outgrow.errors import DiskError, InputError, OutgrowError

# An attribute of an error that `together` has raised: the ranks that know of the failure.
_KNOWN_TO = "_outgrow_known_to"


class Group:
    """The `ranks` (default: all) that do one job. Each of them must make the same calls in the same order.

    One process is a group of one, whose calls communicate with nobody. `name` labels the group's collectives and
    refusals, as in "og.save()". `explain` may replace an error with the one that the user should see.
    """

    def __init__(
        self,
        ranks: Sequence[int] | None = None,
        *,
        name: str = "",
        explain: Callable[[Exception], Exception] = lambda error: error,
    ) -> None:
        self.communicator = communicator(ranks)
        self.ranks = self.communicator.ranks
        self.size = self.communicator.size
        self.index = self.communicator.index  # this rank's position in `ranks`
        self.name = name
        self._explain = explain

    @classmethod
    def alone(cls, *, name: str = "") -> Group:
        """This rank by itself, however many the job has."""
        return cls([rank()], name=name)

    def gather(self, value: object, tag: str = "") -> list[Any]:
        """Every rank's small value, by position, as it comes back from JSON."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        return self.communicator.gather_objects(value, tag=tag or self.name)

    def gather_on_machine(self, value: object) -> list[Any]:
        """The values of the ranks on this machine. The ranks on other machines call it too."""
        values = self.gather(value)
        return [value for member, value in zip(self.ranks, values, strict=True) if is_local(member)]

    @property
    def local_size(self) -> int:
        """How many of the ranks are on this machine. Reading it needs no collective."""
        return sum(map(is_local, self.ranks))

    def check_same(self, values: Mapping[str, str], advice: str = "Pass the same on every rank.") -> None:
        """Raise on every rank unless all give the same `values`. Each key names its value in the message."""
        first, *others = self.gather(values)
        with self.together():
            for member, theirs in zip(self.ranks[1:], others, strict=True):
                for key in [*first, *theirs]:
                    if first.get(key) != theirs.get(key):
                        opening = f"{self.name}: the" if self.name else "The"
                        raise InputError(
                            f"{opening} ranks differ in {key}: {first.get(key)} on rank {self.ranks[0]}, "
                            f"{theirs.get(key)} on rank {member}. {advice}"
                        )

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[torch.Tensor], tag: str = "") -> None:
        """Give `tensors` the first rank's values, in place and unseen by autograd."""
        if self.size == 1:
            return
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor.data)
        for bucket in by_device.values():
            self.communicator.broadcast(bucket, self.ranks[0], tag=tag or self.name)

    def broadcast_random_states(self, generators: Sequence[torch.Generator]) -> None:
        states = [generator.get_state() for generator in generators]
        self.broadcast(states, "the random state")
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def same_random_numbers(self, generators: Sequence[torch.Generator]) -> Iterator[None]:
        """Inside, all ranks draw the first one's numbers. A generator that was elsewhere returns there afterwards."""
        before = [generator.get_state() for generator in generators]
        checksums = self.gather([zlib.crc32(state.numpy().tobytes()) for state in before], "random seeds")
        if any(theirs != checksums[0] for theirs in checksums):
            self.broadcast_random_states(generators)
        try:
            yield
        finally:
            for at, generator in enumerate(generators):
                if checksums[self.index][at] != checksums[0][at]:
                    generator.set_state(before[at])

    @contextlib.contextmanager
    def together(self, tag: str = "") -> Iterator[None]:
        """What fails on any rank in here raises on all. No rank may wait in the body for one that can fail there.

        One of outgrow's errors is raised by every rank, with its class, and names the rank unless all failed alike.
        Any other error stays as it is where it arose. The other ranks raise `DiskError` for an `OSError`, and
        `RankError` for the rest.
        """
        own: Exception | None = None
        try:
            yield
        except Exception as error:
            # After a collective has failed, the other ranks are not where this one would look for them.
            if self.size == 1 or (isinstance(error, RankError) and not self.all_know(error)):
                raise
            own = self._explain(error)
            if own is not error:
                own.__cause__ = error
        if self.size == 1:
            return
        try:
            reports = self.gather(None if own is None else _report(own, self.ranks[self.index]), tag)
        except RankError as error:
            raise (own or error) from None
        if any(reports):
            agreed = self._agree_on_error(own, reports)
            setattr(agreed, _KNOWN_TO, self.ranks)
            raise agreed

    def all_know(self, error: BaseException) -> bool:
        """Whether `error` came out of `together`, so that every rank of the group is raising too."""
        return set(self.ranks) <= set(getattr(error, _KNOWN_TO, ()))

    def _agree_on_error(self, own: Exception | None, reports: list[_Report | None]) -> Exception:
        if own is not None and not isinstance(own, OutgrowError):
            return own
        if own is not None and all(report == reports[0] for report in reports):
            return own
        failures = {member: report for member, report in zip(self.ranks, reports, strict=True) if report}
        # A rank that only passes on another's failure, from a nested block, has the longer message.
        culprit = min(failures, key=lambda member: len(failures[member]["message"]))
        agreed = _rebuild(failures[culprit], culprit)
        agreed.__cause__ = own
        return agreed


class _Report(TypedDict):
    """An error in a form that JSON can carry."""

    classes: list[str]  # its class and that one's bases, in case the receiver has not imported them all
    message: str
    fields: dict[str, int]  # such as `min_memory_bytes`


def _report(error: Exception, member: int) -> _Report:
    if isinstance(error, OSError) and not isinstance(error, OutgrowError):
        error = DiskError(str(error))
    elif not isinstance(error, OutgrowError):
        error = RankError(f"{type(error).__name__}: {error}", member)
    return {
        "classes": [kind.__name__ for kind in type(error).__mro__],
        "message": str(error),
        "fields": {name: value for name, value in vars(error).items() if isinstance(value, int)},
    }


def _rebuild(report: _Report, culprit: int) -> OutgrowError:
    kinds = [OutgrowError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    known = {kind.__name__: kind for kind in kinds}
    nearest = next(known[name] for name in report["classes"] if name in known)
    message = report["message"]
    if not re.match(r"rank \d+: ", message):
        message = f"rank {culprit}: {message}"
    error = nearest(message)
    vars(error).update(report["fields"])
    return error
