"""What cannot run is refused early, and `vllm serve` says why in a few lines."""

import os
import signal
import sys

import pytest
import torch

from tests.support.engine import in_fork
from tests.support.families import GPT_OSS, LINEAR_ATTENTION
from tests.support.models import edit_config, edit_tensors, write_model

# The family, its settings and the engine's options.
FROM_THE_CONFIG = {
    "head_size not supported": ("llama", {"head_dim": 2048}, {}),
    "block_size not supported": ("llama", {}, {"block_size": 3}),
    "cross-attention": ("whisper", {"architectures": ["WhisperForConditionalGeneration"]}, {}),
    "no multiple of 16": ("qwen3_5_text", LINEAR_ATTENTION | {"linear_key_head_dim": 24}, {}),
    "swiglu_limit is 5.0": ("gpt_oss", GPT_OSS | {"swiglu_limit": 5.0}, {}),
}


def refusals_without_weights(root):
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.engine.arg_utils import EngineArgs

    found = {}
    for cause, (family, settings, options) in FROM_THE_CONFIG.items():
        usual = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]}
        AutoConfig.for_model(family, **usual | settings).save_pretrained(root)
        arguments = EngineArgs(str(root), load_format="dummy", skip_tokenizer_init=True, **options)
        with pytest.raises((NotImplementedError, ValueError)) as raised:
            arguments.create_engine_config()
        found[cause] = str(raised.value)
    return found


def test_the_config_alone_is_enough(tmp_path):
    for cause, message in in_fork(refusals_without_weights, tmp_path).items():
        assert cause in message


def serve_until_refused(folder, log):
    """As the command does, but with a forked engine, which need not import vLLM again."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", str(folder), "--skip-tokenizer-init", "--model-impl", "vllm"]
    sys.argv += ["--host", "127.0.0.1", "--port", "0"]
    signal.alarm(300)  # In case it serves.
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    with pytest.raises(Exception, match=r".") as raised:
        main()
    sys.stdout.flush()
    sys.excepthook(raised.type, raised.value, raised.tb)
    sys.stderr.flush()
    return log.read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: edit_config(folder, architectures=["Unheard"]),
            "['Unheard'] are not supported for now.",
        ),
        (
            lambda folder: edit_tensors(
                folder, lambda tensors: tensors.update({"\x1b[2J.bias": torch.ones(1)})
            ),
            "\\x1b[2J.bias does not fit the model",
        ),
    ],
    ids=["from the config", "in the engine's process"],
)
def test_the_server_ends_with_the_cause(tmp_path, damage, cause):
    write_model(tmp_path)
    damage(tmp_path)
    log = in_fork(serve_until_refused, tmp_path, tmp_path / "log")
    assert "Traceback" not in log
    assert cause in log.splitlines()[-1]
    assert len(log.splitlines()[-1]) < 400
