"""The manual's Python and the examples run as printed, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import typer

from outgrow.cli.commands import app
from tests import manual

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def python_blocks(page):
    """Padded, so that a traceback shows the page's own lines."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.S | re.M)
    return [(str(page), "\n" * text.count("\n", 0, block.start(1)) + block[1]) for block in found]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if python_blocks(page)])
def test_a_pages_python_runs(name, tmp_path):
    manual.run(python_blocks(PAGES[name]), tmp_path)


def test_every_command_in_the_manual_has_flags_that_exist():
    """`python -m benchmarks.walkthrough` runs one page's commands in earnest."""
    commands = typer.main.get_command(app).commands
    code = [block for page in PAGES.values() for block in re.findall(r"^```.*?^```", page.read_text(), re.S | re.M)]
    lines = re.findall(r"^(?:\$ )?outgrow ([a-z]+) (.*--.*)", "\n".join(code), re.M)
    assert len(lines) > 10
    for name, rest in lines:
        known = {flag for parameter in commands[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", rest.partition(" #")[0])) <= known, f"outgrow {name} {rest}"


def test_a_broken_block_fails(tmp_path):
    with pytest.raises(NameError, match="missing"):
        manual.run([("page", "known = 1"), ("page", "known + missing")], tmp_path)


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES.values():
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", PAGES["README.md"].read_text()))
    assert listed == set(PAGES) - {"README.md"}


def run_example(name, folder):
    path = ROOT / "examples" / name
    return manual.run([(str(path), path.read_text())], folder)


def numbers(label, printed):
    return [float(number) for number in re.findall(rf"{label} ([\d.e+-]+)", printed)]


def test_the_training_loop_gives_the_losses_of_the_lines_it_replaces(tmp_path):
    source = (ROOT / "examples" / "training_loop.py").read_text()
    plain = re.sub(r"^( *)\S.*  # was: (.*)$", r"\1\2", re.sub(r".*  # new\n", "", source), flags=re.M)
    assert "og." not in plain
    losses = numbers("loss", run_example("training_loop.py", tmp_path))
    assert losses == pytest.approx(numbers("loss", manual.run([("plain", plain)], tmp_path)), rel=1e-3)
    assert losses[-1] < losses[0]


def test_the_image_classifier_learns_and_exports(tmp_path):
    assert numbers("accuracy", run_example("image_classifier.py", tmp_path))[-1] > 0.9


def test_the_tensor_tour_matches_one_process(tmp_path):
    errors = numbers("off by", run_example("tensor_tour.py", tmp_path))
    assert len(errors) == 3
    assert max(errors) < 1e-5


def test_the_trainer_lowers_the_held_out_loss(tmp_path):
    before, after = numbers("held-out loss", run_example("trainer.py", tmp_path))
    assert after < before
    assert (tmp_path / "run" / "trainer" / "model.safetensors").exists()
