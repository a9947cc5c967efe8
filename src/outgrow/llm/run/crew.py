"""The processes that run one job. A single process is a crew of one, and takes the same path."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import outgrow as og
from outgrow import comm, system
from outgrow.errors import BudgetError, InputError, OutgrowError
from outgrow.llm.wording import as_share, mendable
from outgrow.memory import format_size


class Crew:
    """Every rank must call each method, in one order. `launcher_bytes` is the memory of whatever started this rank."""

    def __init__(self, launcher_bytes: int = 0) -> None:
        self.rank, self.size = og.rank(), og.world_size()
        self._everyone = comm.communicator()
        self._agreed: Exception | None = None
        hosts = self.gather(system.host_identity())
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.local_size = len(self._neighbours)
        self.launcher_bytes: int = max(self.gather_on_machine(launcher_bytes))

    def gather(self, value: object, tag: str = "outgrow finetune") -> list[Any]:
        return self._everyone.gather_objects(value, tag=tag)

    def gather_on_machine(self, value: object) -> list[Any]:
        values = self.gather(value)
        return [values[rank] for rank in self._neighbours]

    def machine_bytes(self, own_bytes: int) -> int:
        """The sum over all of the job's processes on this machine."""
        return self.launcher_bytes + int(sum(self.gather_on_machine(own_bytes)))

    def check_same(self, values: Mapping[str, str]) -> None:
        first, *others = self.gather(values)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if first[name] != theirs.get(name)):
                self._agreed = InputError(
                    f"The ranks differ in {name}: {first[name]} on rank 0, {theirs.get(name)} on rank {rank}. "
                    "Give every machine the same flags, data and model."
                )
                raise self._agreed

    @contextmanager
    def together(self) -> Iterator[None]:
        """What fails on any rank in here raises one error on all, which names the rank unless all failed alike."""
        own: Exception | None = None
        message = None
        try:
            yield
        except og.RankError:
            raise
        except Exception as error:
            if self.size == 1 or (message := self._describe(error)) is None:
                raise
            own = error
        try:
            reports = self.gather(own and (message, isinstance(own, InputError)))
        except og.RankError as error:
            raise (own or error) from None
        if failed := [rank for rank, report in enumerate(reports) if report]:
            # A rank that only passes another's failure on has the longer message.
            rank = min(failed, key=lambda rank: len(reports[rank][0]))
            message, refused = reports[rank]
            alike = reports.count(reports[rank]) == self.size
            self._agreed = (InputError if refused else OutgrowError)(message if alike else f"rank {rank}: {message}")
            raise self._agreed from own

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around the whole job. An error that the other ranks do not know of says where it arose.

        One that all know of leaves here once all have cleaned up, since a launcher ends the rest when one rank exits.
        """
        try:
            yield
        except og.RankError:
            raise
        except Exception as error:
            if error is self._agreed:
                with suppress(og.RankError):
                    self.gather(None)
                raise
            if self.size == 1 or (message := self._describe(error)) is None:
                raise
            kind = InputError if isinstance(error, InputError) else OutgrowError
            raise kind(f"rank {self.rank}: {message}") from error

    def _describe(self, error: Exception) -> str | None:
        if isinstance(error, BudgetError) and (self.local_size > 1 or self.launcher_bytes):
            return as_share(str(error), format_size(self.launcher_bytes + self.local_size * error.min_memory_bytes))
        return mendable(error)
