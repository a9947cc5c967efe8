import pytest

from outgrow.llm.options import JobOptions
from outgrow.llm.run.steps import learning_rate


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_schedules(schedule, rates):
    options = JobOptions(model="m", data="d", out="o", lr=2, warmup=2, schedule=schedule)
    assert [learning_rate(options, step, 5) for step in range(5)] == pytest.approx(rates)


@pytest.mark.parametrize(("warmup", "steps"), [(None, 3), (0.29, 29), (29, 29)])
def test_warm_up_by_share(warmup, steps):
    options = JobOptions(model="m", data="d", out="o", lr=1, warmup=warmup)
    assert learning_rate(options, 0, 100) == 1 / steps
