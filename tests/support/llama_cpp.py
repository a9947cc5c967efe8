"""llama.cpp's programs, as the oracle for GGUF files."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request

from scripts.install_llama_cpp import program

MISSING = None if program("llama-server") else "needs llama.cpp: run `python -m scripts.install_llama_cpp`"


def tokenize(file, text):
    command = [program("llama-tokenize"), "--model", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@contextlib.contextmanager
def serving(file, *flags):
    """Yields a function that posts to a `llama-server` of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        with direct.open(f"http://127.0.0.1:{port}/{route}", data) as reply:
            return json.load(reply)

    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--no-warmup", "--fit", "off", *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post("health")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise RuntimeError(log.read().decode(errors="replace")[-2000:])
            yield post
        finally:
            server.kill()
