"""What a run optimises. Each task is one file that implements `protocol.Task`, and one entry here."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from outgrow.llm.options import DEFAULT_BETA, JobOptions
from outgrow.llm.tasks.preference import DirectPreference
from outgrow.llm.tasks.protocol import Task
from outgrow.llm.tasks.supervised import Supervised

TASKS: Mapping[str, Callable[[JobOptions], Task]] = MappingProxyType(
    {"sft": lambda options: Supervised(), "dpo": lambda options: DirectPreference(options.beta or DEFAULT_BETA)}
)

__all__ = ["TASKS", "Task"]
