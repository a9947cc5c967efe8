"""The choice of a PyTorch build, against a stand-in for pip."""

import sys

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


@pytest.mark.parametrize(("status", "quiet", "shown"), [(0, False, ""), (1, True, ""), (1, False, "the cause\n")])
def test_pips_output_is_kept_and_shown_only_after_a_failure(status, quiet, shown, tmp_path, capfd):
    command = [sys.executable, "-S", "-c", f"print('the cause'); raise SystemExit({status})"]
    assert set_up.run_logged(command, tmp_path / "log", quiet) == (status == 0)
    assert capfd.readouterr() == ("", shown)
    assert (tmp_path / "log").read_text() == "the cause\n"
