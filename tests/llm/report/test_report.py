"""The report's page, and the metrics behind it."""

import dataclasses
import itertools
import math
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgrow.llm.events import RecentSteps, SampleReply, StepMetrics
from outgrow.llm.report.charts import MOST_POINTS, History, Series, chart, ticks
from outgrow.llm.report.log import MetricsLog
from outgrow.llm.report.page import Report

HOSTILE = '</title></style><script>alert(1)</script><img src=x onerror="y"> {{ 7 * 7 }} &amp; \' \U0001f600'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def reloads(self):
        return any(attributes.get("http-equiv") == "refresh" for _, attributes in self.tags)


def step(number, **changes):
    fields = {"loss": 3 / number, "grad_norm": 1.0, "lr": 1e-3, "tokens": 5, "seconds": 2.0, "input_tokens": 10}
    times = {"forward_seconds": 0.5, "backward_seconds": 1.5}
    return StepMetrics(step=number, peak_memory_bytes=300 << 20, **fields | times | changes)


def log(folder, remarks, first=0, **changes):
    fields = {"title": "run", "steps": 4, "memory_bytes": 1 << 30, "device_memory_bytes": None, "settings": {}}
    return MetricsLog(Report(folder=folder, **fields | changes), [], remarks.append, first)


def test_the_page_shows_the_run_and_reloads_until_it_ends(tmp_path, remarks):
    kept = log(tmp_path, remarks, device_memory_bytes=2 << 30)
    assert Page(tmp_path).reloads and "step 0 of 4" in Page(tmp_path).text
    kept.add(step(1, initial_eval_loss=3.25))
    assert Page(tmp_path).reloads and "about 6.0 s left" in Page(tmp_path).text
    kept.add(step(2, grad_norm=math.inf, eval_loss=1.125, peak_device_bytes=1 << 30, peak_disk_bytes=3 << 30))
    kept.show("finished")
    page = Page(tmp_path)
    for text in ("Loss1.5from 3", "Held-out loss1.125from 3.25", "300MiB of 1GiB", "1GiB of 2GiB", "Disk3GiB", "75.0%"):
        assert text in page.text
    assert not page.reloads and not remarks
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.jsonl", "report.html"]


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path, remarks):
    sample = SampleReply(prompt=HOSTILE, expected=HOSTILE, before=HOSTILE, after=HOSTILE)
    kept = log(tmp_path, remarks, title=HOSTILE, settings={"DATA": HOSTILE + "\udcff"}, samples=[sample])
    kept.report.remarks = [HOSTILE]
    kept.add(step(1))
    kept.show("failed", HOSTILE)
    page = Page(tmp_path)
    assert page.text.count(HOSTILE) == 9 and not remarks
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & set(more) for tag, more in page.tags)


def test_control_characters_are_shown_as_escapes_and_scripts_that_need_joiners_stay(tmp_path, remarks):
    text = "a\0\x1b[2J\x85\u202eb\n\tم\u200cی"
    sample = SampleReply(prompt=text, expected=text, before=text, after=text)
    kept = log(tmp_path, remarks, title=text, settings={"DATA": text}, samples=[sample])
    kept.report.remarks = [text]
    kept.show("failed", text)
    assert Page(tmp_path).text.count("a\\x00\\x1b[2J\\x85\\u202eb\n\tم\u200cی") == 9


@pytest.mark.parametrize(
    ("losses", "held_out", "warning"),
    [
        ([3, 2], [3, 2, 2.1], ""),
        ([3, 2], [0.01, 0.02, 0.03], ""),
        ([3, 2], [3, 3.2, 4], "rose from 3.0000 to 4.0000"),
        ([3, 2], [3, 2, math.nan], "rose from 3.0000 to nan"),
        ([3, 2], [3, 1, 2], "was 1.0000 after step 1, and ended at 2.0000"),
        ([2, 3, 2, 9, 9, 9], [], "The loss rose from 3.0000 to 9.0000"),
        ([2, 3, 2, 2, 2, 9], [], ""),
    ],
)
def test_a_run_that_made_the_model_worse_gets_a_warning(losses, held_out, warning):
    history = History()
    for number, loss in enumerate(losses, 1):
        initial = held_out[0] if held_out and number == 1 else None
        history.add(
            step(number, loss=loss, initial_eval_loss=initial, eval_loss=held_out[number] if held_out else None)
        )
    assert warning in history.warning() and bool(warning) == bool(history.warning())


def test_the_pace_forgets_the_first_step_and_follows_a_change():
    recent, paces = RecentSteps(), []
    for number, seconds in enumerate([20, 10, 10, 10, 5, 5, 5], 1):
        recent.add(step(number, seconds=seconds))
        paces.append((recent.seconds_per_step, recent.tokens_per_second))
    assert (paces[0], paces[1], paces[-1]) == ((20, 0.5), (10, 1), (5, 2))


def test_a_report_that_cannot_be_written_is_remarked_on_once(tmp_path, remarks):
    (tmp_path / "report.html").mkdir()
    kept = log(tmp_path, remarks)
    kept.add(step(1))
    kept.show("finished")
    assert len(remarks) == 1 and remarks[0].startswith("Cannot write the report, and the run goes on")
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 1


def test_a_resumed_log_equals_the_unbroken_one(tmp_path, remarks):
    steps = [step(1), step(2, grad_norm=math.nan), step(3), step(4)]
    (unbroken := tmp_path / "unbroken").mkdir()
    whole, broken = log(unbroken, remarks), log(tmp_path, remarks)
    for each in steps:
        whole.add(each)
        broken.add(dataclasses.replace(each, loss=99.0) if each.step > 2 else each)
    resumed = log(tmp_path, remarks, first=3)
    for each in steps[2:]:
        resumed.add(each)
    assert (tmp_path / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
    assert resumed.report.history.loss.points == whole.report.history.loss.points and not remarks


def test_a_long_run_keeps_few_points_and_its_spike():
    series = Series()
    for number in range(1, 30_001):
        series.add(number, 50.0 if number == 12_345 else 1.0)
    points = series.points
    assert MOST_POINTS // 2 <= len(points) <= MOST_POINTS and sum(point.total for point in points) == 30_049
    assert all(later.first == earlier.last + 1 for earlier, later in itertools.pairwise(points))
    assert chart({"": series}, 30_000).y_ticks[-1] == (0, "50")


@given(st.lists(st.floats(0, 1e38), min_size=2, max_size=2))
def test_ticks_enclose_any_range(ends):
    low, high = sorted(ends)
    levels = ticks(low, high)
    assert 2 <= len(levels) <= 6 and levels == sorted(set(levels))
    assert levels[0] <= low * (1 + 1e-9) and high * (1 - 1e-9) <= levels[-1]
