"""One model on two nodes, which are both on loopback."""

import contextlib
import signal
import subprocess

import psutil
import pytest
import torch

from tests.support.engine import assert_close
from tests.support.references import reference_checkpoint
from tests.support.server import PROGRAMS, free_port, survivors
from tests.support.tiny_server import forked_server

PIPELINE, TENSOR = "--pipeline-parallel-size=2", "--tensor-parallel-size=2"
EXACT = "--dtype=float32", '--additional-config={"lowbit": {"activations": "float"}}'
MODEL = "gptq-4bit-g64-descact"


def flags_for(split):
    nodes = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return *nodes, split, *EXACT, "--skip-tokenizer-init", "--max-logprobs=-1"


@contextlib.contextmanager
def two_nodes(split, prepare=None):
    model, flags = reference_checkpoint(MODEL)[0], flags_for(split)
    with (
        forked_server(model, *flags, "--node-rank=1", "--headless", servers=0) as second,
        forked_server(model, *flags, prepare=prepare) as first,
    ):
        second.family += second.family[0].children(recursive=True)
        yield first, second


def logprobs_of(server, tokens):
    request = {"prompt": [*tokens, 0], "max_tokens": 1, "prompt_logprobs": -1}
    (choice,) = server.http.post("/v1/completions", json=request).json()["choices"]
    rows = choice["prompt_logprobs"][1:]
    return torch.tensor([[row[str(at)]["logprob"] for at in range(len(row))] for row in rows])


def listening_addresses(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.each_vllm
@pytest.mark.parametrize("split", [PIPELINE, TENSOR])
def test_two_nodes_give_the_logits_of_one_and_stop_together(split):
    reference = reference_checkpoint(MODEL)[1]
    with two_nodes(split) as (first, second):
        assert_close(logprobs_of(first, reference["input_ids"].tolist()), reference["logits"])
        assert listening_addresses(first.family + second.family) == {"127.0.0.1"}
        first.process.terminate()
        assert first.exit_status() == second.exit_status() == 0
        assert "node 1 stops, because node 0 has" in second.log.read_text()


def bear_little_silence():
    from vllm_plugin_lowbit.serving.cpu import nodes

    nodes.SECONDS_OF_SILENCE = 15


@pytest.mark.parametrize(
    ("lost", "number", "cause"),
    [
        (0, signal.SIGKILL, "node 1 ends, because it has lost another node"),
        (1, signal.SIGTERM, "node 0 ends, because node 1 has stopped"),
        (1, signal.SIGSTOP, "node 0 ends, because it has lost another node"),
    ],
)
def test_the_loss_of_one_node_ends_the_other(lost, number, cause):
    with two_nodes(PIPELINE, bear_little_silence) as nodes:
        for process in nodes[lost].family[: 1 if number == signal.SIGTERM else None]:
            process.send_signal(number)
        assert nodes[1 - lost].exit_status(60) == 1
        assert cause in nodes[1 - lost].log.read_text()
        survivors(nodes[lost].family, 0)


@pytest.mark.slow
def test_the_real_command_need_not_kill_a_worker(tmp_path):
    model, flags, log = reference_checkpoint(MODEL)[0], flags_for(PIPELINE), tmp_path / "log"
    command = [PROGRAMS / "vllm", "serve", model, *flags, "--node-rank=1", "--headless"]
    with log.open("w") as output:
        second = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    family = [second]
    try:
        with forked_server(model, *flags) as first:
            family += second.children(recursive=True)
            first.process.terminate()
            assert first.exit_status() == second.wait(30) == 0
            assert "still running" not in first.log.read_text() + log.read_text()
    finally:
        assert survivors(family, 5) == []
