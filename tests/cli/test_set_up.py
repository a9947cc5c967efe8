"""The choice of a PyTorch build, against a stand-in for pip."""

import pytest

from scripts import set_up


@pytest.mark.parametrize(
    ("wants_cpu_build", "reachable", "attempts"),
    [(True, "--no-index", 1), (True, set_up.CPU_INDEX, 2), (True, None, 2), (False, None, 0)],
)
def test_the_pinned_pytorch_comes_from_the_first_source_that_has_it(wants_cpu_build, reachable, attempts):
    calls = []

    def pip(arguments, quiet):
        calls.append(arguments)
        return reachable in arguments or "--editable" in arguments

    assert set_up.install(pip, wants_cpu_build)
    assert [call[-1] for call in calls[:-1]] == ["torch==2.13.0+cpu"] * attempts
    assert calls[-1][:2] == ["torch==2.13.0", "--editable"]
