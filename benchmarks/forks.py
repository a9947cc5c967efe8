"""Python processes that start in milliseconds, by forking from a server that has the libraries imported.

They are real processes, which run the real command, and the ranks that they start are forks too. Their resident memory
is not that of a new interpreter, so nothing here suits a test of a budget.
"""

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import psutil

_SERVING = "OUTGROW_FORK_SERVER"
# What the command sets before it imports these libraries, and one thread, since OpenMP's do not survive a fork.
_ENVIRONMENT = {"TRANSFORMERS_VERBOSITY": "error", "TORCH_CPP_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
_MODULES = """
    outgrow.cli.commands outgrow.cli.progress outgrow.comm.worker outgrow.llm.run.finetune outgrow.checkpoint
    transformers.models.llama.modeling_llama transformers.models.gpt2.modeling_gpt2 peft torch.distributed.run
    transformers.models.auto.tokenization_auto torch._dynamo transformers.conversion_mapping
    transformers.core_model_loading outgrow.cli.launch pydantic.type_adapter pydantic.types pydantic.fields
"""


class Process:
    """`python ARGUMENTS` in a session of its own. `prelude` is code that runs first, so that its forks see it too."""

    def __init__(self, arguments, prelude="", env=None):
        self._logs = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._logs.name, name) for name in ("out", "err"))
        self._out.touch()
        self._err.touch()
        self._seen = set()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        task = (list(map(str, arguments)), prelude, os.environ | _ENVIRONMENT | (env or {}), self._out, self._err)
        self._process = context.Process(target=_serve, args=task)
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, _ENVIRONMENT | {_SERVING: "1", "PYTHONPATH": path}):
            self._process.start()
        self.pid = self._process.pid
        self._seen.add(psutil.Process(self.pid))

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def status(self):
        return self._process.exitcode

    def wait(self, timeout=120):
        self._process.join(timeout)
        assert self.status is not None, f"still running after {timeout} s:\n{self.stdout}{self.stderr}"
        return self.status

    def wait_for(self, text, timeout=120):
        """False if the process ends without having printed it."""
        deadline = time.monotonic() + timeout
        while (running := self.status is None) and text not in self.stdout:
            assert time.monotonic() < deadline, f"no {text!r} in {timeout} s:\n{self.stdout}{self.stderr}"
            time.sleep(0.005)
        return running or text in self.stdout

    def children(self):
        """Oldest first. They are remembered for `strays`."""
        with contextlib.suppress(psutil.NoSuchProcess):
            found = sorted(psutil.Process(self.pid).children(), key=lambda child: child.pid)
            self._seen.update(found)
            return found
        return []

    def strays(self, timeout=10):
        """The processes of its session, and children seen earlier, that do not end in that time."""
        deadline = time.monotonic() + timeout
        while (alive := list(self._alive())) and time.monotonic() < deadline:
            time.sleep(0.01)
        return alive

    def _alive(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                ours = process in self._seen or os.getsid(process.pid) == self.pid
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.children()
        for process in self._alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()
        self._logs.cleanup()


def run(arguments, prelude="", env=None):
    """The exit status, the output and the errors."""
    with Process(arguments, prelude, env) as process:
        return process.wait(300), process.stdout, process.stderr


def _serve(arguments, prelude, env, out, err):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    subprocess.Popen._execute_child = _fork_if_python
    _interpret(arguments, env, prelude)


_execute_child = subprocess.Popen._execute_child


def _fork_if_python(self, args, executable, preexec, close_fds, pass_fds, cwd, env, *more):
    if isinstance(args, str) or args[0] != sys.executable:
        return _execute_child(self, args, executable, preexec, close_fds, pass_fds, cwd, env, *more)
    _, _, _, stdin, _, _, stdout, _, stderr, _, _, _, _, _, new_session, _ = more
    self.pid = os.fork()
    if self.pid:
        self._child_created = True
        return self._close_pipe_fds(*more[3:9])
    if new_session:
        os.setsid()
    for number, given in enumerate((stdin, stdout, stderr)):
        if given != -1:
            os.dup2(given, number)
    # The parent's objects still name these descriptors, so their numbers must not come free.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, nowhere, *pass_fds}:
        os.dup2(nowhere, number)
    _interpret(list(args[1:]), dict(os.environ if env is None else env))


def _interpret(arguments, env, prelude=""):
    """Does what `python` does with -c or -m, and never returns."""
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(env)
        atexit._clear()
        exec(prelude, {})
        start = next(index for index, word in enumerate(arguments) if word in ("-c", "-m"))
        mode, program, *sys.argv[1:] = arguments[start:]
        if mode == "-c":
            exec(program, {"__name__": "__main__"})
        else:
            warnings.filterwarnings("ignore", ".* found in sys.modules")
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status)


if os.environ.pop(_SERVING, None):
    for module in _MODULES.split():
        importlib.import_module(module)
    # Each of these builds something once, and keeps it.
    sys.modules["outgrow.llm.report.page"]._template()
    sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    sys.modules["typer"].main.get_command(sys.modules["outgrow.cli.commands"].app)
    gc.collect()
    gc.freeze()
