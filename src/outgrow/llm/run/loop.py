"""The training loop, with what comes between its steps: checkpoints, evaluation, the journal and a request to stop."""

import dataclasses
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import outgrow as og
from outgrow import system
from outgrow.errors import OutgrowError
from outgrow.llm.data.batches import Order
from outgrow.llm.events import Started, Step, Watcher
from outgrow.llm.options import Options
from outgrow.llm.report import Board, Report
from outgrow.llm.run.checkpoints import Checkpoints, Progress
from outgrow.llm.run.crew import Crew
from outgrow.llm.run.folder import Record
from outgrow.llm.run.job import Job
from outgrow.llm.run.metrics import Journal
from outgrow.llm.run.samples import Comparison
from outgrow.llm.run.schedule import learning_rate
from outgrow.llm.run.steps import evaluate, train
from outgrow.llm.stopping import StopRequest
from outgrow.memory import parse_size


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What is left for the first rank to do, once the model is exported and has left the memory."""

    journal: Journal | None
    record: Record
    comparison: Comparison | None
    others_bytes: int
    """The peaks of the job's other processes on this machine."""


@dataclass(kw_only=True)
class Loop:
    """Every rank has one, and all take the same turns. Only the first has a journal."""

    options: Options
    crew: Crew
    job: Job
    tracer: og.MemoryTracer
    watch: Watcher
    checkpoints: Checkpoints | None
    record: Record
    _journal: Journal | None = None
    _steps: int = 0
    _taken: int = 0
    """Sequences, over all epochs."""
    _last: Step | None = None
    _saved_step: int | None = None
    _stop: StopRequest = field(init=False)

    def run(self, resumed: Progress | None, remarks: list[str], board: Board | None, signals: Sequence[int]) -> Ending:
        options, count = self.options, len(self.job.training)
        order = Order(count=count, batch_size=options.batch_size, seed=options.seed if options.shuffle else None)
        done = resumed.step.step if resumed else 0
        if resumed:
            self._taken, self._saved_step = resumed.epoch * count + min(resumed.offset, count), done
        self._steps = max(done, options.steps or done + order.steps_until(options.epochs or 1, self._taken))
        self._stop = StopRequest(self._acknowledge_stop)
        with self.crew.together():
            if self.crew.rank == 0:
                self.record.write(options.out)
                self._journal = Journal(options.out, self._report(remarks), board, self.watch)
                self._journal.start(done)
        try:
            if (initial := None if resumed else evaluate(self.job, self.crew)) is not None:
                self.watch(f"Held-out loss before training: {initial:.4f}")
            with self._stop.listening(signals):
                self.watch(Started(steps=self._steps, done=done, memory_bytes=self.job.memory_bytes))
                if resumed:
                    self._close(resumed.step)
                for index in range(done, self._steps):
                    sequences, lr = order.batch_after(self._taken), learning_rate(options, index, self._steps)
                    step = train(self.job, self.crew, self.tracer, sequences, index + 1, lr)
                    self._taken += len(sequences)
                    self.watch(step)
                    if self.job.optimizer.skipped:
                        self.watch(f"Step {step.step} changed no weight, since its gradient was not finite.")
                    self._close(dataclasses.replace(step, initial_eval_loss=None if index else initial))
                return self._finish()
        except BaseException as error:
            self._tell_of_end(error)
            raise

    def _close(self, step: Step) -> None:
        """Saves before it evaluates, which changes nothing that is saved. A resumed run comes in here."""
        if self._saved_step != step.step and self.checkpoints and self.checkpoints.is_due(step.step, self._steps):
            step = self._save(step, must=self.options.save_every is not None)
        every = self.options.eval_every
        ends_period = step.step % every == 0 if every else self._taken % len(self.job.training) == 0
        if self.job.held_out and step.eval_loss is None and (ends_period or step.step == self._steps):
            began = time.perf_counter()
            if (loss := evaluate(self.job, self.crew, give_up=self._stopping)) is not None:
                step = dataclasses.replace(step, eval_loss=loss, eval_seconds=time.perf_counter() - began)
                self.watch(f"Held-out loss after step {step.step}: {loss:.4f}")
        if (stopping := self._stopping()) and self._saved_step != step.step:
            step = self._save(step, must=True)
        self._last = step
        if self._journal:
            self._journal.add(step)
        if stopping:
            self._stop.made = True  # A launcher's signal to the ranks that are slower to end is no new request.
            self._tell_of_end(KeyboardInterrupt())
            self._journal = self._saved_step = None
            # The first rank to end may be the end of all.
            self.crew.gather(None)
            raise KeyboardInterrupt

    def _save(self, step: Step, *, must: bool) -> Step:
        """Where nobody asked for the checkpoint, to end the run for want of it would lose what it was to protect."""
        if self.checkpoints is None:
            return step
        began = time.perf_counter()
        with self.crew.together():
            if self._journal:
                self._journal.sync()
        epoch, offset = divmod(self._taken, len(self.job.training))
        progress = Progress(
            step=step,
            epoch=epoch,
            offset=offset,
            precision=self.job.precision,
            rows=self.job.micro_batching.rows,
            identity=self.record.identity,
        )
        try:
            path = self.checkpoints.save(self.job, progress)
        except OutgrowError as error:
            if must or isinstance(error, og.RankError):
                raise
            self.watch(f"No checkpoint was saved after step {step.step}, and the run goes on. {error}")
        else:
            self._saved_step = step.step
            self.watch(f"Saved {path}.")
        return dataclasses.replace(step, save_seconds=step.save_seconds + time.perf_counter() - began)

    def _finish(self) -> Ending:
        """A request to stop that comes now lets the export end."""
        try:
            with self.crew.together():
                self.job.export(self.options.out)
        except OutgrowError as error:
            # With no checkpoint of the last step, the run's result would go with the process.
            if self._last and self._saved_step != self._last.step and not isinstance(error, og.RankError):
                with suppress(OutgrowError):
                    self._save(self._last, must=True)
            raise
        comparison, seconds = None, sum(self._journal.report.history.seconds.values()) if self._journal else 0
        try:
            comparison = None if self._stopping() else Comparison(self.job, self.options, self._steps, seconds)
        except og.RankError:
            raise
        except Exception as error:
            # Raises in turn unless all ranks have failed, since the others are then in some other collective.
            self.crew.gather(None, tag=f"a failure to generate: {type(error).__name__}")
            self.watch(f"The report goes without samples: {error}")
        own = system.peak_resident_bytes()
        others = self.crew.machine_bytes(own) - own
        return Ending(journal=self._journal, record=self.record, comparison=comparison, others_bytes=others)

    def _stopping(self) -> bool:
        return any(self.crew.gather(self._stop.made))

    def _acknowledge_stop(self) -> None:
        # A signal handler may have interrupted a print.
        if self.crew.rank == 0:
            with suppress(OSError):
                os.write(1, b"\n" * os.isatty(1) + b"Stopping after this step. Press Ctrl-C again to end at once.\n")

    def _tell_of_end(self, error: BaseException) -> None:
        way = f"Pass --resume to go on after step {self._saved_step}." if self._saved_step else ""
        if way:
            self.watch(way)
        if self._journal:
            stopped = isinstance(error, KeyboardInterrupt | SystemExit)
            self._journal.show("stopped" if stopped else "failed", way if stopped else f"{error} {way}")

    def _report(self, remarks: list[str]) -> Report:
        options = self.options
        model = os.path.basename(os.path.abspath(options.model))
        return Report(
            folder=options.out,
            title=f"{model} on {os.path.basename(os.path.abspath(options.data or ''))}",
            steps=self._steps,
            memory_bytes=self.job.memory_bytes,
            device_memory_bytes=parse_size(options.device_memory) if options.device_memory else None,
            settings=self.record.identity.settings,
            remarks=remarks,
        )
