"""vLLM's server, forked from a process that has vLLM imported, and a tiny chat model for it."""

import contextlib
import importlib
import itertools
import json
import os
import string
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import httpx
import openai
import psutil

from tests.support import engine
from tests.support.models import write_model
from tests.support.server import free_port, survivors, wait_until_ready

VOCABULARY, WORDS = 1152, 1100  # As in Qwen, the model has more tokens than the tokenizer.
END, SECOND_END = 2, 3
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['content'] == 'spin' %}"
    "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
    "{% endif %}"
    "{{ message['role'] + ': ' + message['content'] + '<end>' }}"
    "{% endfor %}"
)


def write_tiny_chat_model(folder, context=256):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    write_model(folder, vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=context)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, SECOND_END]}))
    special = ["<pad>", "<start>", "<end>", "<stop>"]
    letters = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.product(string.ascii_letters, repeat=2))[: WORDS - len(letters)]
    words = {word: index for index, word in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(words, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special[1:])  # As in Llama 3, token 0 is ordinary text.
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


@dataclass
class Server:
    process: BaseProcess
    family: list[psutil.Process]  # The first process, and all that it has started.
    http: httpx.Client
    log: Path
    temporary: Path

    def exit_status(self, seconds=30):
        """All of its processes must end."""
        assert survivors(self.family, seconds) == [], self.log.read_text()
        self.process.join()
        return self.process.exitcode

    def client(self):
        address = f"{self.http.base_url}/v1"
        return openai.OpenAI(base_url=address, api_key="none", max_retries=0)

    def files_left(self):
        return [file for file in self.temporary.rglob("*") if not file.is_dir()]


def tiny_server(model, *flags, **options):
    small = ["--served-model-name", "tiny", "--enforce-eager", "--max-num-seqs", "32"]
    return forked_server(model, *small, *flags, **options)


def forked_server(model, *flags, prepare=None, servers=1, **environment):
    """`prepare` is called in its process before it starts. With no `servers`, none is awaited."""
    arguments = [str(model), "--quantization", "lowbit", "--api-server-count", str(servers), *flags]
    return _forked(_serve, arguments, prepare, servers, environment)


def forked_gateway(*arguments, prepare=None, **environment):
    """`lowbit serve`."""
    return _forked(_serve_several, list(map(str, arguments)), prepare, 1, environment)


@contextlib.contextmanager
def _forked(command, arguments, prepare, servers, environment):
    port = free_port()
    first_flag = next((at for at, word in enumerate(arguments) if word.startswith("--")), 99)
    arguments[first_flag:first_flag] = ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        log, temporary = Path(folder, "log"), Path(folder, "tmp")
        log.touch()
        temporary.mkdir()
        process = engine._context.Process(
            target=_run, args=(command, arguments, log, temporary, prepare, environment)
        )
        process.start()
        first = psutil.Process(process.pid)
        family = [first]
        try:
            if servers:
                wait_until_ready(log, process.is_alive, servers)
            family += first.children(recursive=True)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
                yield Server(process, family, http, log, temporary)
        finally:
            process.terminate()
            survivors(family, 30)
            process.join()


def _run(command, arguments, log, temporary, prepare, environment):
    importlib.import_module(engine.PRELOAD)
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.update(environment, TMPDIR=str(temporary), VLLM_ENABLE_V1_MULTIPROCESSING="1")
    tempfile.tempdir = None
    if prepare:
        prepare()
    command(arguments)


def _serve_several(arguments):
    from vllm_plugin_lowbit.cli import main

    sys.exit(main(["serve", *arguments]))


def _serve(arguments):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command = ServeSubcommand()
    args = command.subparser_init(FlexibleArgumentParser().add_subparsers()).parse_args(arguments)
    command.validate(args)
    command.cmd(args)
