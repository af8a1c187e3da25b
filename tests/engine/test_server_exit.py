"""However the server ends, all its processes end, its streams end and its status tells why."""

import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.tiny_server import CHAT, tiny_server, write_tiny_chat_model

ENDLESS = CHAT | {"max_tokens": 30_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_chat_model(tmp_path_factory.mktemp("model"), context=2**15)


def events_after(server, action, **fields):
    with server.http.stream("POST", "/v1/chat/completions", json=ENDLESS | fields) as stream:
        lines = filter(None, stream.iter_lines())
        assert json.loads(next(lines).removeprefix("data: "))["choices"]
        action()
        *events, last = (line.removeprefix("data: ") for line in lines)
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def wait_for_line(server, text):
    while text not in server.log.read_text():
        assert server.process.is_alive()
        time.sleep(0.01)


def engine_of(server):
    (engine,) = (each for each in server.family if "EngineCor" in each.name())
    return engine


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_a_server_whose_engine_is_killed_fails(model, death):
    with tiny_server(model) as server:
        events = events_after(server, lambda: engine_of(server).send_signal(death), max_tokens=1000)
        assert ("error" in events[-1]) == (death == signal.SIGKILL)
        assert server.exit_status() == 1
        assert "its engine died" in server.log.read_text()
        assert server.files_left() == []


def break_the_input_thread():
    from vllm.v1.engine.core import EngineCoreProc

    EngineCoreProc.preprocess_add_request = EngineCoreProc._handle_request_preproc_error = None


def test_a_dead_thread_in_the_engine_ends_the_server(model):
    with tiny_server(model, prepare=break_the_input_thread) as server:
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 500
        assert server.exit_status() == 1
        assert "process_input_sockets failed" in server.log.read_text()


def test_the_engine_and_its_workers_end_with_a_killed_server(model):
    with tiny_server(model, "--tensor-parallel-size", "2", VLLM_API_KEY="key") as server:
        assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 401
        assert sum("Worker" in each.name() for each in server.family) == 2
        assert server.files_left()
        server.process.kill()
        assert server.exit_status() == -signal.SIGKILL
        assert server.files_left() == []


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the first process", "all"])
def test_sigterm_lets_an_answer_finish_and_takes_no_new_request(model, send):
    def stop():
        send(server.process.pid, signal.SIGTERM)
        wait_for_line(server, "stopping once the open answers (1)")
        with pytest.raises(httpx.ConnectError):
            server.http.get("/health")

    with tiny_server(model) as server:
        usage = {"include_usage": True}
        *_, last, counts = events_after(server, stop, max_tokens=1000, stream_options=usage)
        assert last["choices"][0]["finish_reason"] == "length"
        assert counts["usage"]["completion_tokens"] == 1000
        assert server.exit_status() == 0
        assert alarms(server) == []


def alarms(server):
    lines = server.log.read_text().partition("  Address  ")[2].splitlines()
    return [line for line in lines if re.search(r"(?i)warning|error|leak|kill", line)]


def test_an_idle_server_ends_cleanly(model):
    with tiny_server(model) as server:
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 200
        server.process.terminate()
        assert server.exit_status(10) == 0
        assert (alarms(server), server.files_left()) == ([], [])


def test_an_answer_that_outlasts_the_timeout_ends_with_an_error(model):
    with tiny_server(model, "--shutdown-timeout=1") as server:
        assert "error" in events_after(server, server.process.terminate)[-1]
        assert server.exit_status() == 0


def test_a_second_ctrl_c_ends_an_open_stream_and_waits_for_no_client(model):
    def press_twice():
        os.killpg(server.process.pid, signal.SIGINT)
        wait_for_line(server, "Another signal")
        os.killpg(server.process.pid, signal.SIGINT)

    with (
        tiny_server(model) as server,
        socket.create_connection(("127.0.0.1", server.http.base_url.port)) as stalled,
    ):
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert "error" in events_after(server, press_twice)[-1]
        assert server.exit_status() == 0
        assert server.files_left() == []


def test_sigterm_ends_the_server_while_a_template_spins(model):
    spin = {"messages": [{"role": "user", "content": "spin"}]}
    with (
        tiny_server(model, VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT="0") as server,
        ThreadPoolExecutor(1) as caller,
    ):
        before = server.family[0].cpu_times().user
        answer = caller.submit(server.http.post, "/v1/chat/completions", json=spin)
        while server.family[0].cpu_times().user < before + 0.5 and not answer.done():
            time.sleep(0.05)
        server.process.terminate()
        assert server.exit_status() == 0
        assert "the server is ending" in answer.result().text


@pytest.mark.slow
def test_several_api_servers_ask_for_the_key_and_end_with_their_parent(model):
    with tiny_server(model, "--api-key", "key", servers=2) as server:
        for _ in range(20):  # Either may take a new connection.
            answer = server.http.post("/invocations", json=CHAT, headers={"Connection": "close"})
            assert answer.status_code == 401
        tools = [{"type": "function", "function": {"name": "look"}}]
        key = {"Authorization": "Bearer key"}
        answer = server.http.post("/v1/chat/completions", json=CHAT | {"tools": tools}, headers=key)
        assert "template ignores tools" in answer.text  # As the first process has found out.
        server.process.kill()
        assert server.exit_status() == -signal.SIGKILL
        assert server.files_left() == []
