"""Which flag would help most, found by planning the job again with each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from outgrow.errors import InputError
from outgrow.llm.forecast.outlook import Outlook
from outgrow.llm.options import Options
from outgrow.memory import format_size

_WORTH_SAYING = 1.05
_LORA_RANK = 16
# With these, the job computes something else, beyond rounding.
_CHANGE_THE_RESULT = frozenset({"batch_size", "lora", "precision", "reading", "state_bits"})


@dataclass(frozen=True, kw_only=True)
class Advice:
    flag: str
    tokens_per_second: float
    changes_result: bool


def advise(outlook: Outlook, look_ahead: Callable[[Options], Outlook]) -> list[Advice]:
    """What makes the job fit, or else faster. Flags that leave the result alone come first, and then the fastest."""
    options, best = outlook.job.options, dict[str, Advice]()
    for name, value, flag in _variants(outlook):
        try:
            other = look_ahead(replace(options, **{name: value}))
        except InputError:  # The flag does not go with the others, or with this model.
            continue
        # A larger value of one flag must be worth it over the smaller.
        to_beat = best[name].tokens_per_second if name in best else outlook.tokens_per_second * (not outlook.refusal)
        if other.refusal is None and other.tokens_per_second >= _WORTH_SAYING * to_beat:
            changes = name in _CHANGE_THE_RESULT
            best[name] = Advice(flag=flag, tokens_per_second=other.tokens_per_second, changes_result=changes)
    return sorted(best.values(), key=lambda advice: (advice.changes_result, -advice.tokens_per_second))


def _variants(outlook: Outlook) -> Iterator[tuple[str, Any, str]]:
    """A field of the options, its new value, and the flag for that."""
    job, site, options = outlook.job, outlook.site, outlook.job.options

    def flag(name: str, value: object) -> tuple[str, Any, str]:
        return name, value, f"--{name.replace('_', '-')} {value}"

    def larger(now: int, least: int, most: float) -> Iterator[str]:
        start = max(now, least)
        sizes = {start * factor for factor in (1, 2, 4)} if outlook.refusal or job.size.evicts else set()
        return (format_size(size) for size in sorted({min(size, most) for size in sizes}) if size > now)

    if options.memory is not None or site.estimate:
        budgets = larger(site.memory.machine_bytes, outlook.min_memory_bytes, site.free_memory_bytes)
        yield from (flag("memory", size) for size in budgets)
    if options.device_memory is not None and site.device_memory_bytes is not None:
        # A GPU that the user has described is the one that they have.
        most = outlook.min_device_memory_bytes if site.estimate else torch.cuda.mem_get_info(site.device)[0]
        budgets = larger(site.device_memory_bytes, outlook.min_device_memory_bytes, most)
        yield from (flag("device_memory", size) for size in budgets)
    if options.micro_batch_size is not None:
        yield "micro_batch_size", None, "no --micro-batch-size"
    yield from (flag(name, "auto") for name in ("activations", "zero") if getattr(options, name) != "auto")
    if options.tp > 1:
        yield flag("tp", 1)
    if not site.estimate:
        ranks = torch.cuda.device_count() if site.device.type == "cuda" else 1
        yield from [flag("nproc", ranks)] * (ranks != site.ranks)
    if options.save_every and outlook.refusal:
        yield from (flag("keep_checkpoints", 1), flag("save_every", 0))
    # A described rate of matrix products is that of one precision.
    if not site.estimate or site.precision == "fp32":
        yield flag("precision", "bf16" if site.precision == "fp32" else "fp32")
    if options.state_bits == 32:
        yield flag("state_bits", 8)
    if outlook.refusal is None:
        yield from (flag("batch_size", options.batch_size * factor) for factor in (2, 4))
    elif (half := job.work.lengths.longest // 2) > 1:
        yield "reading", replace(options.reading, seq_len=half), f"--seq-len {half}"
    if options.lora is None:
        yield flag("lora", _LORA_RANK)
