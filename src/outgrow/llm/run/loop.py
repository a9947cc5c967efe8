"""The training loop, with what comes between its steps: checkpoints, evaluation, the log and a request to stop."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import outgrow as og
from outgrow import system
from outgrow.errors import OutgrowError
from outgrow.llm.events import Started, StepMetrics, Watcher
from outgrow.llm.options import JobOptions
from outgrow.llm.report.log import MetricsLog
from outgrow.llm.report.page import Report
from outgrow.llm.report.trackers import Tracker
from outgrow.llm.run.checkpoints import Checkpoints, Position, Progress, Reference
from outgrow.llm.run.folder import Identity, RunRecord
from outgrow.llm.run.job import PreparedJob
from outgrow.llm.run.recovery import Recovery
from outgrow.llm.run.samples import Comparison
from outgrow.llm.run.steps import evaluate, learning_rate, train
from outgrow.llm.stopping import StopRequest
from outgrow.llm.wording import label


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What is left for the first rank to do, once the model is exported and has left the memory."""

    options: JobOptions
    """With all that the run has filled in."""
    log: MetricsLog
    identity: Identity
    has_tokenizer: bool
    comparison: Comparison | None
    others_bytes: int
    """The peaks of the job's other processes on this machine."""


class Loop:
    """Every rank has one, and all take the same turns. Only the first has a log."""

    def __init__(
        self, job: PreparedJob, reference: Reference, checkpoints: Checkpoints, identity: Identity, watch: Watcher
    ) -> None:
        self._job = job
        self._group = job.group
        self._reference = reference
        self._checkpoints = checkpoints
        self._identity = identity
        self._watch = watch
        self._recovery = Recovery(job, watch)
        self._stop = StopRequest(self._acknowledge_stop)
        self._log: MetricsLog | None = None
        self._steps = 0
        self._taken = 0  # rows, over all epochs
        self._last: StepMetrics | None = None  # the last finished step
        self._saved_step: int | None = None
        self._unsaveable_step: int | None = None

    def run(
        self, resumed: Progress | None, remarks: list[str], trackers: Sequence[Tracker], signals: Sequence[int]
    ) -> Ending | None:
        """Trains to the last step and exports. Only the first rank gets an `Ending`."""
        job, options = self._job, self._job.options
        position = Position.of(job, resumed)
        order = position.order
        done = position.done
        self._taken = position.taken
        self._steps = position.steps
        if resumed:
            self._saved_step = done
        with self._group.together():
            if self._group.index == 0:
                RunRecord(identity=self._identity).write(options.out)
                self._log = MetricsLog(self._report(remarks), trackers, self._watch, first_step=done)
        try:
            initial = None if resumed else self._evaluate().get("eval_loss")
            if initial is not None:
                self._watch(f"Held-out loss before training: {initial:.4f}")
            with self._stop.listening(signals):
                self._watch(Started(steps=self._steps, done=done, memory_bytes=job.memory.machine_bytes))
                if resumed:
                    self._close(resumed.step)
                for index in range(done, self._steps):
                    self._close(self._step(index, order.batch_after(self._taken), None if index else initial))
                return self._finish()
        except BaseException as error:
            if isinstance(error, Exception):
                self._rescue(error)
            self._tell_of_end(error)
            raise

    def _step(self, index: int, numbers: list[int], initial_eval_loss: float | None) -> StepMetrics:
        lr = learning_rate(self._job.options, index, self._steps)
        step, breach = self._recovery.run(lambda: train(self._job, self._reference["training"], numbers, index + 1, lr))
        self._last = replace(step, initial_eval_loss=initial_eval_loss)
        self._taken += len(numbers)
        self._watch(step)
        if self._job.optimizer.skipped:
            self._watch(f"Step {step.step} changed no weight, since its gradient was not finite.")
        self._recovery.judge(breach)
        return self._last

    def _close(self, step: StepMetrics) -> None:
        """What follows a step. It saves before it evaluates, so a resumed run comes in here."""
        if self._saved_step != step.step and self._checkpoints.is_due(self._job, step.step, self._steps):
            step = self._save(step, must=self._job.options.save_every is not None)
        step = self._evaluated(step)
        if (stopping := self._stopping()) and self._saved_step != step.step:
            step = self._save(step, must=True)
        self._last = step
        with self._group.together():
            if self._log:
                self._log.add(step)
        if stopping:
            self._stop.made = True  # A launcher's signal to the ranks that are slower to end is no new request.
            self._tell_of_end(KeyboardInterrupt())
            self._log = self._saved_step = None
            self._group.gather(None)  # The first rank to end may be the end of all.
            raise KeyboardInterrupt

    def _evaluated(self, step: StepMetrics) -> StepMetrics:
        """`step` with its held-out metrics, if it is due any."""
        job, every = self._job, self._job.options.eval_every
        ends_period = step.step % every == 0 if every else self._taken % len(job.corpus.training) == 0
        if not job.corpus.held_out or step.eval_loss is not None or not (ends_period or step.step == self._steps):
            return step
        began = time.perf_counter()
        if not (metrics := self._evaluate()):
            return step
        loss = metrics.pop("eval_loss")
        others = "".join(f", {label(name.removeprefix('eval_'))} {value:.4f}" for name, value in metrics.items())
        self._watch(f"Held-out loss after step {step.step}: {loss:.4f}{others}")
        seconds = time.perf_counter() - began
        return replace(step, eval_loss=loss, eval_seconds=seconds, task_metrics=step.task_metrics | metrics)

    def _evaluate(self) -> dict[str, float]:
        return self._recovery.run(lambda: evaluate(self._job, self._reference["held_out"], give_up=self._stopping))

    def _save(self, step: StepMetrics, *, must: bool) -> StepMetrics:
        """Saves a checkpoint. Unless it `must`, a failure is only remarked on: to end would lose what it protects."""
        if not self._checkpoints.possible:
            return step
        began = time.perf_counter()
        with self._group.together():
            if self._log:
                self._log.sync()
        try:
            self._write_checkpoint(step)
        except OutgrowError as error:
            if must or isinstance(error, og.RankError) or not self._recovery.is_whole:
                self._unsaveable_step = step.step
                raise
            self._watch(f"No checkpoint was saved after step {step.step}, and the run goes on. {error}")
        else:
            self._checkpoints.remove_old()
        return replace(step, save_seconds=step.save_seconds + time.perf_counter() - began)

    def _write_checkpoint(self, step: StepMetrics) -> None:
        state = (self._job, step, self._taken, self._identity, self._reference)
        path = self._recovery.run(lambda: self._checkpoints.save(*state))
        self._saved_step = step.step
        self._watch(f"Saved {path}.")

    def _rescue(self, error: Exception) -> None:
        """Saves the last finished step of a run that fails. Older checkpoints stay, in case this one has diverged."""
        step = self._last
        if step is None or step.step in (self._saved_step, self._unsaveable_step) or not self._checkpoints.possible:
            return
        try:
            if self._group.size > 1 and not self._group.all_know(error):
                raise OutgrowError("Not every rank can take part.")
            if not self._recovery.is_whole:
                raise OutgrowError("The error came in the middle of an update, which left the weights half changed.")
            with suppress(OutgrowError):  # The metrics may be what failed, and matter less.
                if self._log:
                    self._log.sync()
            self._write_checkpoint(step)
        except Exception as cause:  # The first error is the one to end with.
            self._watch(f"Step {step.step} cannot be saved. {cause}")

    def _export(self) -> None:
        with self._group.together():
            self._job.export()

    def _finish(self) -> Ending | None:
        """Exports, and takes the samples. A request to stop that comes now lets the export end."""
        self._recovery.run(self._export)
        comparison = None
        seconds = sum(self._log.report.history.seconds.values()) if self._log else 0
        try:
            comparison = None if self._stopping() else Comparison(self._job, self._steps, seconds)
        except og.RankError:
            raise
        except Exception as error:
            # Raises in turn unless all ranks have failed, since the others are then in some other collective.
            self._group.gather(None, tag=f"a failure to generate: {type(error).__name__}")
            self._watch(f"The report goes without samples: {error}")
        _, *peaks = self._group.gather_on_machine(system.peak_resident_bytes())
        if self._log is None:
            return None
        others_bytes = self._job.memory.launcher_bytes + sum(peaks)
        return Ending(
            options=self._job.options,
            log=self._log,
            identity=self._identity,
            has_tokenizer=self._job.tokenizer is not None,
            comparison=comparison,
            others_bytes=others_bytes,
        )

    def _stopping(self) -> bool:
        return any(self._group.gather(self._stop.made))

    def _acknowledge_stop(self) -> None:
        # A signal handler may have interrupted a print.
        if self._group.index == 0:
            with suppress(OSError):
                os.write(1, b"\n" * os.isatty(1) + b"Stopping after this step. Press Ctrl-C again to end at once.\n")

    def _tell_of_end(self, error: BaseException) -> None:
        way = f"Pass --resume to go on after step {self._saved_step}." if self._saved_step else ""
        if way:
            self._watch(way)
        if self._log and isinstance(error, KeyboardInterrupt | SystemExit):
            self._log.show("stopped", way)
        elif self._log:
            self._log.show("failed", f"{error} {way}")

    def _report(self, remarks: list[str]) -> Report:
        options = self._job.options
        model = os.path.basename(os.path.abspath(options.adapter or options.model))
        data = [os.path.basename(os.path.abspath(source)) for source in options.sources]
        return Report(
            folder=options.out,
            title=f"{model} on {', '.join(data)}",
            steps=self._steps,
            memory_bytes=self._job.memory.machine_bytes,
            device_memory_bytes=self._job.optimizer.plan.device_memory_bytes,
            settings=self._identity.settings,
            remarks=remarks,
        )
