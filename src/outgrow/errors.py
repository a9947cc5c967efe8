"""The errors that a user can mend. The command prints them as one line; anything else is a bug."""


class OutgrowError(Exception):
    """A failure whose message names the cause and the way out."""


class InputError(OutgrowError, ValueError):
    """A file, model or option was refused before any work was done."""


class BudgetError(InputError):
    """The memory budget cannot hold the job. `min_memory_bytes` is the least that is known to be needed."""

    def __init__(self, message: str, min_memory_bytes: int = 0) -> None:
        super().__init__(message)
        self.min_memory_bytes = min_memory_bytes


class DiskError(OutgrowError, OSError):
    """A read or write of training data failed."""
