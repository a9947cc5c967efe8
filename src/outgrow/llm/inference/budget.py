"""A frozen model under the command's flags for the machine: what is left for its work, or the budget that it needs."""

from collections.abc import Mapping
from typing import Any

import outgrow as og
from outgrow import devices, system
from outgrow.errors import BudgetError
from outgrow.llm.forecast.needs import SAFE_SHARE, Memory
from outgrow.llm.models.generation import Generator
from outgrow.llm.models.hub import weights_folder
from outgrow.llm.models.lora import keeping_trained_layers
from outgrow.llm.models.trainable import use_device
from outgrow.memory import format_size, parse_size

_GPU_WORK_SHARE = 0.5


class InferenceBudget:
    """Takes `memory`, `disk`, `device`, `device_memory`, `precision` and perhaps `quantize` from `flags`."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        if flags["memory"] is None:
            self.nbytes = system.resident_bytes() + int(SAFE_SHARE * system.available_bytes())
            self._named = f"The free memory, {format_size(self.nbytes)},"
        else:
            given = parse_size(flags["memory"], "--memory")
            self.nbytes = min(given, system.container_limit_bytes() or given)
            self._named = f"--memory {flags['memory']}"
        self._device = use_device(flags["device"])
        names = ("precision", "disk", "device_memory", "quantize")
        self._options = {name: flags[name] for name in names if flags.get(name) is not None}
        self._options |= {"memory": self.nbytes, "device": self._device, "weights_in_place": True}

    def plan(self, generator: Generator) -> Any:
        return og.plan(generator.model, None, weights=weights_folder(generator.base), **self._options)

    def load(self, generator: Generator) -> None:
        with keeping_trained_layers(generator.model):
            og.prepare(generator.model, None, weights=weights_folder(generator.base), **self._options)

    def check(self, least_bytes: int, working_bytes: int, advice: str) -> None:
        """Refuses work that does not fit beside a model that needs `least_bytes`. `advice` says how to need less."""
        needed = least_bytes + (0 if devices.is_gpu(self._device) else working_bytes)
        needed = max(needed, system.peak_resident_bytes())
        if needed > self.nbytes:
            quote = Memory(machine_bytes=self.nbytes, launcher_bytes=0, local_ranks=1).quote(needed)
            least = format_size(quote)
            cause = f"{self._named} is too small: this needs at least {least}"
            raise BudgetError(f"{cause}. Pass --memory {least} or more; {advice}.", quote)

    def spare_bytes(self, plan: Any) -> int:
        """What the compute device has beyond the least that the model needs."""
        if not devices.is_gpu(self._device):
            return int(self.nbytes - plan.min_memory_bytes)
        return int(_GPU_WORK_SHARE * (plan.device_memory_bytes or devices.interface_for(self._device).free_bytes()))
