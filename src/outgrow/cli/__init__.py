"""The `outgrow` command: arguments, progress and messages."""

import os
import sys
import warnings
from collections.abc import Sequence

from outgrow.cli.launch import first_on_machine, let_first_rank_speak, missing_library, show_warning, stream_downloads
from outgrow.cli.text import say
from outgrow.errors import InputError
from outgrow.llm.wording import mendable


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. Only a bug raises."""
    if missing := missing_library():
        return _fail(f"The command needs {missing}. Install outgrow again with its [finetune] extra.", 2)
    import typer

    from outgrow.cli.commands import app

    stream_downloads()
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            status = typer.main.get_command(app).main(words, prog_name="outgrow", standalone_mode=False)
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}. See --help.", 2)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if (message := mendable(error)) is None:
            raise
        return _fail(message, 2 if isinstance(error, InputError) else 1)
    if status == 130:
        return _fail("Interrupted.", 1) if first_on_machine() else 1
    return status or 0


def _fail(message: str, status: int) -> int:
    let_first_rank_speak()
    say(message)
    return status


__all__ = ["main"]
