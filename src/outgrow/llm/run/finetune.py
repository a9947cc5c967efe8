"""A run from start to end: the first step or a checkpoint, the loop, the export."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import outgrow as og
from outgrow import system
from outgrow.errors import InputError
from outgrow.llm.data.cache import TokenCache
from outgrow.llm.events import Started, Step, Watcher
from outgrow.llm.options import METRICS_FILE, Options
from outgrow.llm.report import Board
from outgrow.llm.run.checkpoints import Checkpoints, Progress
from outgrow.llm.run.crew import Crew
from outgrow.llm.run.folder import Record, claimed, read_record, seen_by_all
from outgrow.llm.run.identity import LENGTH, Identity, decides_result, identify
from outgrow.llm.run.job import prepared_job
from outgrow.llm.run.loop import Ending, Loop
from outgrow.llm.stopping import stop_signals
from outgrow.memory import format_size


class _NothingToDo(Exception):
    pass


def finetune(options: Options, watch: Watcher, launcher_bytes: int = 0, signals: Sequence[int] | None = None) -> None:
    """Every rank of the world calls this. Only the first tells `watch` anything.

    Once training has begun, any of `signals` ends it with a checkpoint, and then with KeyboardInterrupt on every rank.
    """
    og.init(timeout=options.timeout)
    crew = Crew(launcher_bytes)
    with crew.working(), claimed(options, crew), suppress(_NothingToDo):
        signals = stop_signals() if signals is None else signals
        ending = _train(options, crew, watch if crew.rank == 0 else lambda event: None, signals)
        _end(options, ending, watch)


def _train(options: Options, crew: Crew, watch: Watcher, signals: Sequence[int]) -> Ending:
    crew.check_same({"--resume": str(options.resume), "--save-every": str(options.save_every)})
    with crew.together():
        board = Board(options.out / "tensorboard") if options.tensorboard and crew.rank == 0 else None
    checkpoints = Checkpoints(options, crew, watch)
    if not (can_save := seen_by_all(options.out, crew)):
        cause = "Checkpoints need an --out that every machine shares, and these machines do not share it."
        with crew.together():
            if options.save_every or checkpoints.paths:
                raise InputError(f"{cause} Put it on a network file system.")
        watch(f"{cause} This run saves none.")
    progress = checkpoints.peek()
    record = _earlier_record(options, crew, progress)
    identities: list[Identity] = []
    remarks: list[str] = []

    def remark(text: str | Started | Step) -> None:
        remarks.append(str(text))
        watch(text)

    def admit(model: Any, training: TokenCache, held_out: TokenCache) -> None:
        with crew.together():
            own = identify(options, crew.size, model, training, held_out)
        identities.append(Identity(**crew.gather(vars(own))[0]))
        with crew.together():
            if record is not None:
                identities[0].check_continues(record.identity, options.out)
                _check_same_kind(options, identities[0], record)
        with crew.together():
            if record is not None and record.finished:
                _check_finished(options, identities[0], record, crew, resumable=progress is not None, watch=watch)

    chosen = options
    if progress is not None and options.precision == "auto":
        chosen = dataclasses.replace(options, precision=progress.precision)  # type: ignore[arg-type]
    rows = progress.rows if progress else None
    with og.MemoryTracer() as tracer, prepared_job(chosen, crew, remark, rows=rows, admit=admit) as job:
        if (progress := checkpoints.load(job)) is not None:
            remark(f"Resuming after step {progress.step.step}, from {checkpoints.paths[-1]}.")
            for change in identities[0].changes_since(progress.identity).values():
                remark(f"Changed since the checkpoint: {change}.")
            if progress.rows != job.micro_batching.rows:
                remark(f"Micro-batches had {progress.rows} sequences, and now have {job.micro_batching.rows}.")
        elif options.resume:
            remark(f"{options.out} holds no checkpoint yet, so the run starts at its first step.")
        loop = Loop(
            options=options,
            crew=crew,
            job=job,
            tracer=tracer,
            watch=watch,
            checkpoints=checkpoints if can_save else None,
            record=Record(identity=identities[0]),
        )
        return loop.run(progress, remarks, board, signals)


def _end(options: Options, ending: Ending, watch: Watcher) -> None:
    if (journal := ending.journal) is None:
        return
    try:
        if ending.comparison:
            ending.comparison.ask_source_model()
    except Exception as error:
        watch(f"The report goes without samples from before training: {error}")
    finally:
        journal.report.samples = ending.comparison.samples if ending.comparison else []
        journal.show("finished")
        dataclasses.replace(ending.record, finished=True).write(options.out)
    peak, budget = ending.others_bytes + system.peak_resident_bytes(), journal.report.memory_bytes
    watch(f"Saved the model to {options.out}. Peak memory: {format_size(peak)} of {format_size(budget)}.")


def _earlier_record(options: Options, crew: Crew, progress: Progress | None) -> Record | None:
    """Of the run that is to be resumed. A folder of checkpoints that was copied by itself has none of its own."""
    record = None
    with crew.together():
        if options.resume and crew.rank == 0:
            record = read_record(options.out) or (Record(identity=progress.identity) if progress else None)
            metrics = options.out / METRICS_FILE
            if record is None and os.path.exists(metrics) and os.path.getsize(metrics):
                raise InputError(f"{options.out} holds a {METRICS_FILE} and no run to resume. Choose another --out.")
    stored = crew.gather(record and dataclasses.asdict(record))[0]
    return Record.from_json(stored) if stored else None


def _check_same_kind(options: Options, identity: Identity, record: Record) -> None:
    """`from_pretrained` would put the adapter on top of the merged model."""
    if (change := identity.changes_since(record.identity).get("--merge")) and any(options.out.glob("*.safetensors")):
        raise InputError(
            f"{options.out} holds the run's result already, and {change}. Resume as before; `outgrow export` then "
            "writes the other kind to a new folder."
        )


def _check_finished(
    options: Options, identity: Identity, record: Record, crew: Crew, *, resumable: bool, watch: Watcher
) -> None:
    """A finished model is replaced only by more of the same run. One that was deleted is made again."""
    if not crew.gather(any(options.out.glob("*.safetensors")))[0]:
        return
    changes = {name: text for name, text in identity.changes_since(record.identity).items() if decides_result(name)}
    if not changes:
        watch(f"The run in {options.out} has finished already. Pass more --steps or --epochs to go on with it.")
        raise _NothingToDo
    if not resumable or not LENGTH & changes.keys():
        way = "Pass more --steps or --epochs to go on with it" if resumable else "It kept no checkpoint to go on from"
        raise InputError(
            f"{options.out} holds a finished run, and {'; '.join(changes.values())}. {way}; "
            "to start a new run, choose another --out."
        )
