"""Starts a command's work: the slow imports, and a job in this process, on new ranks, or as another launcher's rank.

A launcher's memory counts against `--memory`, so ours never imports PyTorch.
"""

import gc
import importlib
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import metadata

import psutil
from packaging.requirements import Requirement

from outgrow import system
from outgrow.cli.text import say
from outgrow.comm import RankError, Ranks
from outgrow.errors import InputError, OutgrowError
from outgrow.llm.options import JobOptions
from outgrow.llm.stopping import StopRequest, stop_signals

# A launcher grows a little while it waits and reports.
_LAUNCHER_SLACK_BYTES = 4 << 20
_FIRST_WORD_SECONDS = 5


def launch(options: JobOptions) -> None:
    if os.environ.get("WORLD_SIZE", "").strip() not in ("", "1") or _under_torchrun():
        if options.nproc not in (None, 1):
            raise InputError("--nproc starts ranks, and a launcher has started these. Use torchrun's --nproc-per-node.")
        _run_as_rank(options)
        return
    options.check_paths(writes=True)
    options.check_ranks(count := options.nproc or options.tp)
    if count == 1:
        _run(options)
        return
    # PyTorch's own log of a lost connection would come on top of our message.
    quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
    with Ranks(count, quiet, light=True) as ranks:
        _supervise(ranks, options)


def show_warning(message: object, *_: object, **__: object) -> None:
    if first_on_machine():
        say(f"warning: {message}")


def let_first_rank_speak() -> None:
    """Waits for the machine's first rank, which usually has the same to say. Once it exits, torchrun ends this one."""
    if _under_torchrun() and not first_on_machine():
        time.sleep(_FIRST_WORD_SECONDS)


def first_on_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _supervise(ranks: Ranks, options: JobOptions) -> None:
    """Runs the job on `ranks`. They ignore Ctrl-C, and hear of it from here: first by SIGTERM, then by a kill."""
    stop = StopRequest(ranks.request_stop, ranks.kill)
    try:
        with stop.listening(stop_signals()):
            ranks.run(_run_as_own_rank, options)
    except RankError as error:
        raise _reported(error, stopping=stop.made) from None
    finally:
        # A rank that is killed leaves the cursor as its progress bar had it.
        with suppress(OSError):
            if sys.stdout.isatty():
                print("\x1b[?25h", end="", flush=True)


def _run(options: JobOptions, launcher_bytes: int = 0, signals: Sequence[int] | None = None) -> None:
    import_libraries()
    from outgrow.cli.progress import Display
    from outgrow.llm.run import finetune as run

    with closing(Display()) as display:
        run.finetune(options, display, launcher_bytes, signals)


def _run_as_own_rank(options: JobOptions) -> None:
    warnings.showwarning = show_warning
    with _unwinding_on_sigterm():
        _run(options, _parent_bytes(), stop_signals(ctrl_c=False))


def _run_as_rank(options: JobOptions) -> None:
    if _under_torchrun():
        threading.Thread(target=_die_with, args=(os.getppid(),), name="outgrow-lifeline", daemon=True).start()
    try:
        with _unwinding_on_sigterm():
            _run(options, _parent_bytes() if _under_torchrun() else 0)
    except (OutgrowError, KeyboardInterrupt) as error:
        from outgrow.comm.world import leave

        # The command prints these and exits in good order, so the other ranks would not learn the cause.
        leave(error.__cause__ or error)
        raise


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Exits in good order on the signal by which launchers end ranks. Before training there is nothing to save."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        # It comes as a failed rank exits, and an exception in an exit handler prints a traceback.
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _die_with(parent: int) -> None:
    """Ends this process with its parent, since a torchrun that is killed leaves its ranks running."""
    while os.getppid() == parent and psutil.pid_exists(parent):  # on Windows an orphan keeps its parent's number
        time.sleep(0.5)
    os._exit(1)


def _parent_bytes() -> int:
    return system.resident_bytes(os.getppid()) + _LAUNCHER_SLACK_BYTES


def _reported(error: RankError, *, stopping: bool) -> BaseException:
    """What the command would have raised in one process."""
    if stopping and isinstance(error.__cause__, SystemExit | RankError | None):
        return KeyboardInterrupt()
    if isinstance(error.__cause__, OutgrowError | KeyboardInterrupt):
        return error.__cause__
    if isinstance(error.__cause__, SystemExit):
        return RankError(f"rank {error.rank} was stopped by SIGTERM.", error.rank)
    return RuntimeError(str(error)) if "Traceback" in str(error) else error


def missing_library() -> str | None:
    """The first of the [finetune] extra that is not installed, or too old."""
    for wanted in map(Requirement, metadata.requires("outgrow") or ()):
        if wanted.marker and wanted.marker.evaluate({"extra": "finetune"}):
            found = next((each.version for each in metadata.distributions(name=wanted.name)), None)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                return f"{wanted.name}{wanted.specifier}, and finds {found or 'none'}"
    return None


def stream_downloads() -> None:
    """The hub's parallel downloader takes memory by the gigabyte; its plain one streams. Call this before it loads."""
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")


def import_libraries() -> None:
    """Imports PyTorch and transformers with the collector off, which would walk their objects again and again."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        for name in ("torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto"):
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
