"""What a run optimises. Each task is one file that implements `protocol.Task`, and one entry here."""

from collections.abc import Mapping
from types import MappingProxyType

from outgrow.llm.tasks.protocol import Task
from outgrow.llm.tasks.supervised import Supervised

TASKS: Mapping[str, Task] = MappingProxyType({"sft": Supervised()})

__all__ = ["TASKS", "Task"]
