"""A progress bar on a terminal, and one plain line a step anywhere else."""

import datetime
import sys
from collections import deque

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from outgrow.cli.text import printable
from outgrow.finetune.events import Started, Step
from outgrow.memory import format_size


class Display:
    """A run's watcher. Close it to give the terminal back."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._started = Started(steps=0, memory_bytes=0)
        self._recent: deque[Step] = deque(maxlen=20)

    def __call__(self, event: str | Started | Step) -> None:
        match event:
            case str():
                self._line(event)
            case Started():
                self._started = event
                if sys.stdout.isatty() and self._console.is_interactive:
                    columns = (MofNCompleteColumn(), BarColumn(None), TextColumn("{task.description}", markup=False))
                    self._bar = Progress(*columns, console=self._console, auto_refresh=False, expand=True)
                    self._bar.add_task("first step...", total=event.steps)
                    self._bar.start()
            case Step():
                self._step(event)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _step(self, step: Step) -> None:
        self._recent.append(step)
        steps, seconds = self._started.steps, sum(recent.seconds for recent in self._recent)
        speed = sum(recent.input_tokens for recent in self._recent) / seconds
        left = datetime.timedelta(seconds=round((steps - step.step) * seconds / len(self._recent)))
        memory = f"{format_size(step.peak_memory_bytes)}/{format_size(self._started.memory_bytes)}"
        status = f"loss {step.loss:.4f}  {speed:,.0f} tokens/s  memory {memory}  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step.step, description=status, refresh=True)
        else:
            self._line(f"step {step.step}/{steps}  {status}")
        if step.step == steps:
            self.close()
        if step.eval_loss is not None:
            self._line(f"Held-out loss after step {step.step}: {step.eval_loss:.4f}")

    def _line(self, text: str) -> None:
        self._console.print(printable(text))
