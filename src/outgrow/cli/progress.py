"""A progress bar on a terminal or in a notebook, and one plain line a step anywhere else."""

import datetime
import importlib
import os
import sys
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from outgrow.cli.text import printable
from outgrow.llm.events import RecentSteps, Started, StepMetrics
from outgrow.llm.wording import in_flags, label
from outgrow.memory import format_size


class Display:
    """A run's watcher. Close it to give the terminal back. A terminal or pipe that has gone does not end the run."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._notebook_bar: Any = None
        self._started = Started(steps=0, done=0, memory_bytes=0)
        self._recent = RecentSteps()

    def __call__(self, event: str | Started | StepMetrics) -> None:
        try:
            self._show(event)
        except OSError:
            # What is left in the buffer would fail again, at every line and at exit.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def _show(self, event: str | Started | StepMetrics) -> None:
        match event:
            case str():
                self._line(in_flags(event))
            case Started():
                self._started = event
                if self._console.is_jupyter and event.done < event.steps:
                    # A widget where the notebook has those, and else one line that rewrites itself.
                    tqdm = importlib.import_module("tqdm.auto").tqdm
                    layout = "{n_fmt}/{total_fmt} {bar} {desc}"
                    self._notebook_bar = tqdm(total=event.steps, initial=event.done, bar_format=layout, file=sys.stdout)
                elif sys.stdout.isatty() and self._console.is_interactive and event.done < event.steps:
                    columns = (MofNCompleteColumn(), BarColumn(None), TextColumn("{task.description}", markup=False))
                    self._bar = Progress(*columns, console=self._console, auto_refresh=False, expand=True)
                    self._bar.add_task("first step...", total=event.steps, completed=event.done)
                    self._bar.start()
            case StepMetrics():
                self._step(event)

    def close(self) -> None:
        if self._notebook_bar is not None:
            self._notebook_bar.close()
            self._notebook_bar = None
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
            self._bar = None

    def _step(self, step: StepMetrics) -> None:
        self._recent.add(step)
        steps = self._started.steps
        speed = self._recent.tokens_per_second
        left = datetime.timedelta(seconds=round((steps - step.step) * self._recent.seconds_per_step))
        memory = f"{format_size(step.peak_memory_bytes)}/{format_size(self._started.memory_bytes)}"
        others = "".join(f"{label(name)} {value:.2f}  " for name, value in step.task_metrics.items())
        status = f"loss {step.loss:.4f}  {others}{speed:,.0f} tokens/s  memory {memory}  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step.step, description=status, refresh=True)
        elif self._notebook_bar is not None:
            self._notebook_bar.set_description_str(status, refresh=False)
            self._notebook_bar.update()
        else:
            self._line(f"step {step.step}/{steps}  {status}")
        if step.step == steps:
            self.close()

    def _line(self, text: str) -> None:
        if self._bar:
            self._console.print(printable(text))
        elif self._notebook_bar is not None:
            self._notebook_bar.write(printable(text))
        else:
            print(printable(text), flush=True)
