"""A run from start to end: the inputs, the first step or a checkpoint, the loop, the export."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import outgrow as og
from outgrow import system
from outgrow.comm import Group
from outgrow.errors import BudgetError, InputError, OutgrowError
from outgrow.llm.events import Watcher
from outgrow.llm.forecast import agreement, needs
from outgrow.llm.options import JobOptions
from outgrow.llm.report.trackers import trackers_for
from outgrow.llm.run.checkpoints import Checkpoints
from outgrow.llm.run.folder import RunRecord, claimed, earlier_record, identify, is_complete
from outgrow.llm.run.job import check_same_flags, prepare_job, read_inputs
from outgrow.llm.run.loop import Ending, Loop
from outgrow.llm.run.reference import reference_for
from outgrow.llm.stopping import stop_signals
from outgrow.llm.wording import as_share, mendable
from outgrow.memory import format_size


def finetune(
    options: JobOptions, watch: Watcher, launcher_bytes: int = 0, signals: Sequence[int] | None = None
) -> None:
    """Runs the job. Every rank calls this, with the memory of whatever started it. Only the first tells `watch`.

    Once training has begun, any of `signals` ends it with a checkpoint, and then with KeyboardInterrupt on every rank.
    """
    og.init(timeout=options.timeout)
    everyone = Group()
    launcher_bytes = max(everyone.gather_on_machine(launcher_bytes))
    explain = functools.partial(_explain, launcher_bytes=launcher_bytes, local_ranks=everyone.local_size)
    group = Group(explain=explain)
    with _failing_in_order(group, explain), claimed(options, group):
        check_same_flags(options, group)
        memory = agreement.share_memory(options, group, launcher_bytes)
        watch = watch if group.index == 0 else lambda event: None
        ending = _train(options, group, memory, watch, stop_signals() if signals is None else signals)
        if ending is not None:
            _end(ending, watch)


def _train(
    options: JobOptions, group: Group, memory: needs.Memory, watch: Watcher, signals: Sequence[int]
) -> Ending | None:
    """Trains and exports. Nothing that it returns refers to the model, whose room the source model then needs."""
    remarks: list[str] = []

    def remark(text: str) -> None:
        remarks.append(text)
        watch(text)

    with group.together():
        trackers = trackers_for(options) if group.index == 0 else []
    checkpoints = Checkpoints(options, group, watch)
    saved = checkpoints.peek()
    earlier = earlier_record(options, group, saved.identity if saved else None)
    if earlier and options.reading.task is None:  # A resumed run keeps the task that it was given.
        task: Any = earlier.identity.settings.get("--task")
        options = replace(options, reading=replace(options.reading, task=task))
    with og.MemoryTracer() as tracer, read_inputs(options, group, memory, remark, checkpoints.tensor_names) as inputs:
        identity = identify(inputs)
        if earlier and is_complete(options.out, identity, earlier, group, resumable=saved is not None):
            watch(f"The run in {options.out} has finished already. Pass more --steps or --epochs to go on with it.")
            return None
        job = prepare_job(inputs, memory, tracer, remark, saved)
        reference = reference_for(job, identity, saved, watch)
        resumed = checkpoints.resume(job, identity, remark)
        loop = Loop(job, reference, checkpoints, identity, watch)
        return loop.run(resumed, remarks, trackers, signals)


def _end(ending: Ending, watch: Watcher) -> None:
    """The first rank, by itself, completes the report and marks the run as finished."""
    options = ending.options
    if warning := ending.log.report.history.warning():
        watch(warning)
    try:
        if ending.comparison:
            ending.comparison.ask_source_model()
    except Exception as error:
        watch(f"The report goes without samples from before training: {error}")
    finally:
        ending.log.report.samples = ending.comparison.samples if ending.comparison else []
        ending.log.show("finished", warning)
        ending.log.write_card(options)
        RunRecord(identity=ending.identity, finished=True).write(options.out)
    peak = format_size(ending.others_bytes + system.peak_resident_bytes())
    watch(f"Saved the model to {options.out}. Peak memory: {peak} of {format_size(ending.log.report.memory_bytes)}.")
    if ending.has_tokenizer:
        for line in _next_commands(options):
            watch(line)


def _next_commands(options: JobOptions) -> Iterator[str]:
    out = _word(options.out)
    held_out = _word(options.eval) if isinstance(options.eval, Path) else "HELD_OUT_DATA"
    start = system.shell_word(options.adapter or options.model)
    memory = f" --memory {system.shell_word(options.memory)}" if options.memory else ""
    yield "To talk to it, to score it beside the model that it began as, or to serve it:"
    yield f"  outgrow chat {out}{memory}"
    yield f"  outgrow eval {out} {held_out} --baseline {start}{memory}"
    yield f"  outgrow export {out} {_word(options.out / 'model.gguf')}"


def _word(path: Path) -> str:
    """`path` as one argument for a shell, which no command takes for a flag."""
    return system.shell_word(f"./{path}" if str(path).startswith("-") else str(path))


def _explain(error: Exception, *, launcher_bytes: int, local_ranks: int) -> Exception:
    """The error as a user of several ranks should read it. A bug stays as it is."""
    if isinstance(error, BudgetError) and (local_ranks > 1 or launcher_bytes):
        least = launcher_bytes + local_ranks * error.min_memory_bytes
        return BudgetError(as_share(str(error), format_size(least)), error.min_memory_bytes)
    message = mendable(error)
    return error if message is None or isinstance(error, OutgrowError) else OutgrowError(message)


@contextmanager
def _failing_in_order(group: Group, explain: Callable[[Exception], Exception]) -> Iterator[None]:
    """Around the whole job. An error that the other ranks do not know of says where it arose.

    One that all know of leaves here once all have cleaned up, since a launcher ends the rest when one rank exits.
    """
    try:
        yield
    except Exception as error:
        if group.all_know(error):
            with suppress(og.RankError):
                group.gather(None)
            raise
        if group.size == 1 or isinstance(error, og.RankError) or mendable(error) is None:
            raise
        kind = InputError if isinstance(error, InputError) else OutgrowError
        raise kind(f"rank {group.index}: {explain(error)}") from error
