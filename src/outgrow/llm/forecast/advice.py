"""The flags that would help a job, found by planning it again with each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from outgrow import devices
from outgrow.errors import InputError
from outgrow.llm.forecast.estimate import Estimate
from outgrow.llm.options import JobOptions, flag
from outgrow.memory import format_size

_FASTER = 1.05
_LESS_WRITTEN = 0.9
_LORA_RANK = 16
# With these, the job computes something else, beyond rounding.
_CHANGE_THE_RESULT = frozenset({"batch_size", "lora", "master_bits", "precision", "quantize", "reading", "state_bits"})

Change = dict[str, Any]
"""Fields of the options, and their new values."""


@dataclass(frozen=True, kw_only=True)
class Advice:
    flag: str
    tokens_per_second: float
    disk_write_bytes_per_step: int
    changes_result: bool


def advise(estimate: Estimate, estimate_with: Callable[[JobOptions], Estimate]) -> list[Advice]:
    """What makes the job fit, or else faster or write less. Flags that leave the result alone come first."""
    advice: dict[object, Advice] = {}
    to_beat: dict[object, Estimate] = {}
    for change in (*_machine_changes(estimate), *_job_changes(estimate)):
        try:
            other = estimate_with(replace(estimate.job.options, **change))
        except InputError:  # The flag does not go with the others, or with this model.
            continue
        # A larger size must be worth it over the smaller. Each fate of the activations stands for itself.
        kind = change.get("activations", tuple(change))
        if _is_better(other, to_beat.get(kind, estimate)):
            to_beat[kind] = other
            text = " ".join(_as_flag(name, value) for name, value in change.items())
            advice[kind] = _advice(text, other, changes_result=not _CHANGE_THE_RESULT.isdisjoint(change))
    found = sorted(advice.values(), key=lambda each: (each.changes_result, -each.tokens_per_second))
    if estimate.refusal is not None and all(each.changes_result for each in found):
        found.insert(0, _advice(_what_is_missing(estimate), estimate, changes_result=False))
    return found


def _advice(text: str, estimate: Estimate, *, changes_result: bool) -> Advice:
    return Advice(
        flag=text,
        tokens_per_second=estimate.tokens_per_second,
        disk_write_bytes_per_step=estimate.written_bytes,
        changes_result=changes_result,
    )


def _is_better(other: Estimate, than: Estimate) -> bool:
    if other.refusal is not None or than.refusal is not None:
        return other.refusal is None
    written, written_before = (each.written_bytes / each.job.options.batch_size for each in (other, than))
    return other.tokens_per_second >= _FASTER * than.tokens_per_second or written < _LESS_WRITTEN * written_before


def _as_flag(name: str, value: Any) -> str:
    if name == "reading":
        return f"--seq-len {value.seq_len}"
    return f"no {flag(name)}" if value is None else f"{flag(name)} {value}"


def _what_is_missing(estimate: Estimate) -> str:
    """The machine that the figures of a job which does not fit are for."""
    cluster = estimate.cluster
    missing = []
    if estimate.min_memory_bytes > cluster.memory.machine_bytes:
        missing.append(f"--memory {format_size(estimate.min_memory_bytes)}")
    if estimate.min_device_memory_bytes > (cluster.device_memory_bytes or math.inf):
        missing.append(f"--device-memory {format_size(estimate.min_device_memory_bytes)}")
    if estimate.lacks_disk:
        missing.append(f"--disk-space {format_size(estimate.disk_bytes)}")
    return " ".join(missing)


def _machine_changes(estimate: Estimate) -> Iterator[Change]:
    """Those that leave the result alone."""
    cluster = estimate.cluster
    job = estimate.job
    options = job.options
    is_short = estimate.refusal is not None or job.size.evicts or job.recomputed_blocks > 0

    def larger(name: str, now: int, least: int, most: float) -> list[Change]:
        sizes = {min(factor * max(now, least), most) for factor in (1, 2, 4)}
        return [{name: format_size(size)} for size in sorted(sizes) if size > now and is_short]

    if options.memory is not None or estimate.is_described:
        yield from larger("memory", cluster.memory.machine_bytes, estimate.min_memory_bytes, cluster.safe_memory_bytes)
    if options.device_memory is not None and cluster.device_memory_bytes is not None:
        # A GPU that the user has described is the one that they have.
        least = estimate.min_device_memory_bytes
        most = least if estimate.is_described else devices.interface_for(cluster.device).free_bytes()
        yield from larger("device_memory", cluster.device_memory_bytes, least, most)
    if options.micro_batch_size is not None:
        yield {"micro_batch_size": None}
    yield from ({name: "auto"} for name in ("activations", "zero") if getattr(options, name) != "auto")
    if is_short and estimate.refusal is None:
        yield from ({"activations": fate} for fate in ("recompute", "spill") if fate != options.activations)
    if options.tp > 1:
        yield {"tp": 1}
    usual_ranks = len(devices.gpus()) if devices.is_gpu(cluster.device) else 1
    if not estimate.is_described and cluster.ranks != usual_ranks:
        yield {"nproc": usual_ranks}
    if options.save_every:
        yield from ({"keep_checkpoints": 1}, {"save_every": 0})


def _job_changes(estimate: Estimate) -> Iterator[Change]:
    """Those that change the result."""
    cluster = estimate.cluster
    options = estimate.job.options
    is_short = estimate.refusal is not None or estimate.job.size.evicts
    # A described rate of matrix products is that of one precision.
    if not estimate.is_described or cluster.precision == "fp32":
        yield {"precision": "bf16" if cluster.precision == "fp32" else "fp32"}
    if options.state_bits == 32:
        yield {"state_bits": 8}
    if options.master_bits == 32:
        in_bf16: Change = {} if cluster.precision == "bf16" or options.precision == "auto" else {"precision": "bf16"}
        yield in_bf16 | {"master_bits": 16}
    if estimate.refusal is None:
        yield from ({"batch_size": options.batch_size * factor} for factor in (2, 4))
    elif (half := estimate.job.work.lengths.longest // 2) > 1:
        yield {"reading": replace(options.reading, seq_len=half)}
    with_adapters: Change = {} if options.lora else {"lora": _LORA_RANK}
    if with_adapters:
        yield with_adapters
    if options.quantize is None and is_short:
        yield with_adapters | {"quantize": "nf4"}
