"""The real `vllm serve`, on loopback."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil

PROGRAMS = Path(sys.executable).parent


@contextlib.contextmanager
def serve(model, log, *flags, programs=PROGRAMS, **popen_options):
    """Yields a client. At the end, SIGTERM to the first process must end all the others."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [programs / "vllm", "serve", model, "--quantization", "lowbit"]
    with log.open("w") as output:
        server = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port), *flags],
            stdout=output,
            stderr=subprocess.STDOUT,
            **popen_options,
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        left = _terminate(server) if server.poll() is None else []
    assert not left, f"SIGTERM left {left} behind"


def _terminate(server):
    left, deadline = [server, *server.children(recursive=True)], time.monotonic() + 60
    server.terminate()
    while (left := list(filter(_is_alive, left))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    server.wait()
    return left


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
