"""The manual's whole programs run as printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize(("page", "result"), [("training.md", "model.safetensors"), ("distributed.md", None)])
def test_the_first_example_runs(page, result, tmp_path):
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)[1])
    printed = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    assert (tmp_path / result).exists() if result else len(set(re.findall(rb"\d+\.\d+", printed))) == 1
