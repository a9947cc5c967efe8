"""Takes a picture of a run's report with Chromium.

python -m scripts.report_picture RUN_FOLDER [docs/report.png] [--dark] [--size 1200x1266]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/report.png"))
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--size", default="1200x1266")
    options = parser.parse_args()
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        sys.exit("There is no chromium on PATH.")
    if not (page := options.run.resolve() / "report.html").exists():
        sys.exit(f"There is no {page}.")
    flags = [*QUIET.split(), "--headless", "--disable-sync", "--hide-scrollbars"]
    flags += [f"--window-size={options.size.replace('x', ',')}", f"--screenshot={options.picture.resolve()}"]
    flags += ["--blink-settings=preferredColorScheme=0"] * options.dark
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with tempfile.TemporaryDirectory() as profile:
        subprocess.run([browser, *flags, f"--user-data-dir={profile}", page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main()
