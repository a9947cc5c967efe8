# SHIM: llm.export.tuned.export_tuned
from pathlib import Path
from typing import Any

from outgrow.llm.export.tuned import export_tuned


def export_merged(adapted: Any, base: str, path: Path, dtype: Any) -> None:
    export_tuned(adapted, base, path, dtype, merge=True, files={})
