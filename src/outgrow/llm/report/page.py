"""report.html: one file, with no script and nothing to fetch."""

import datetime
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

import jinja2

from outgrow import system
from outgrow.llm.events import SampleReply
from outgrow.llm.report.charts import PARTS, History, chart, number
from outgrow.llm.wording import in_flags, label, without_controls
from outgrow.memory import format_size

REPORT_FILE = "report.html"
_REFRESH_SECONDS = 10

Status = Literal["running", "finished", "stopped", "failed"]


@dataclass(kw_only=True)
class Report:
    folder: Path
    title: str
    steps: int
    memory_bytes: int
    device_memory_bytes: int | None
    settings: Mapping[str, str]
    remarks: Sequence[str] = ()
    samples: Sequence[SampleReply] = ()
    history: History = field(default_factory=History)
    _due: float = 0.0

    def refresh(self) -> None:
        """Writes the page, unless that was done a moment ago."""
        if time.monotonic() >= self._due:
            self.write("running")

    def write(self, status: Status, message: str = "") -> None:
        """Replaces the page. A browser sees the earlier page or this one, never a part."""
        self._due = time.monotonic() + _REFRESH_SECONDS
        partial = self.folder / f".{REPORT_FILE}.partial"
        try:
            # A file's name may hold bytes that are no text.
            partial.write_text(self._render(status, message), "utf-8", "backslashreplace")
            system.retry_while_open(os.replace, partial, self.folder / REPORT_FILE)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _render(self, status: Status, message: str) -> str:
        history = self.history
        last = history.recent.last
        done = last.step if last else 0
        between = (history.seconds["eval_seconds"] + history.seconds["save_seconds"]) / max(history.steps, 1)
        steps = max(self.steps, done)
        return _template().render(
            report=self,
            status=status,
            message=in_flags(message),
            reload_seconds=_REFRESH_SECONDS,
            now=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
            done=done,
            steps=steps,
            history=history,
            last=last,
            speed=history.recent.tokens_per_second,
            elapsed=sum(history.seconds.values()),
            left=(steps - done) * (history.recent.seconds_per_step + between),
            parts=[(name, history.seconds[part]) for part, name in PARTS.items()],
            loss=chart({"Training": history.loss, "Held out": history.eval_loss}, steps, from_zero=False),
            small_charts={
                "Learning rate": chart({"": history.lr}, steps),
                "Tokens a second": chart({"": history.speed}, steps),
                "Gradient norm": chart({"": history.grad_norm}, steps),
                **{
                    label(name).capitalize(): chart({"": each}, steps, from_zero=False)
                    for name, each in history.task_metrics.items()
                },
            },
        )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"number": number, "size": format_size, "duration": _duration}
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))


def _shown(value: object) -> object:
    """Every value on the page passes through here. A macro's markup, a subclass of str, has done so already."""
    return without_controls(value) if type(value) is str else value


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    for large, large_name, small, small_name in ((86400, "d", 3600, "h"), (3600, "h", 60, "min")):
        if seconds >= large:
            return f"{seconds // large:.0f} {large_name} {seconds % large // small:.0f} {small_name}"
    return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
