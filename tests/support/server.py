"""The real `vllm serve`, on loopback."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil

PROGRAMS = Path(sys.executable).parent


@contextlib.contextmanager
def serve(model, log, *flags, programs=PROGRAMS, port=None, **popen_options):
    """Yields a client. At the end, SIGTERM to the first process must end all the others.

    A list of models goes to `lowbit serve`.
    """
    port = port or free_port()
    command = [programs / "vllm", "serve", model, "--quantization", "lowbit"]
    if isinstance(model, list):
        command = [programs / "lowbit", "serve", *model]
    with log.open("w") as output:
        server = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port), *flags],
            stdout=output,
            stderr=subprocess.STDOUT,
            **popen_options,
        )
    try:
        wait_until_ready(log, lambda: server.poll() is None)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        left = _terminate(server) if server.poll() is None else []
    assert not left, f"SIGTERM left {left} behind"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until_ready(log, is_running, servers=1):
    deadline = time.monotonic() + 600
    while log.read_text().count("Application startup complete") < servers or (
        "  Address  " not in log.read_text()
    ):
        assert is_running(), log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def held_bytes(processes):
    """What they would hold on a machine where nothing else shares their libraries."""
    anonymous, files = 0, {}
    for process in processes:
        totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        anonymous += 1024 * int(re.search(r"Pss_Anon: +(\d+)", totals)[1])
        for file in process.memory_maps():
            files[file.path] = max(files.get(file.path, 0), file.rss - file.anonymous)
    return anonymous + sum(files.values())


@contextlib.contextmanager
def peak_growth(process):
    """Yields a function that says by how many bytes its memory has risen at most since now."""

    def peak():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    start = peak()
    yield lambda: peak() - start


def survivors(processes, seconds):
    """Kills and returns those that have not ended by then."""
    deadline = time.monotonic() + seconds
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in processes:
        process.kill()
    return processes


def _terminate(server):
    family = [server, *server.children(recursive=True)]
    server.terminate()
    left = survivors(family, 90)
    server.wait()
    return left


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
