"""`make gpu-smoke`: the engine on the GPU backend. It needs vLLM, and a GPU or the emulator."""

import json

import pytest
import torch

from tests.gpu_smoke.settings import GPUS, NAMES, OPTIONS
from tests.support.engine import MODES, assert_agrees, error
from tests.support.families import OLDER
from tests.support.models import DEEPSEEK_V32, write_model
from tests.support.references import SPLITS, reference_checkpoint
from tests.support.tiny_server import forked_server

HAS_LATENT_ATTENTION = ("ct-w4a16-g32-kimi-moe", "fp8-block-deepseek-v3")  # Not in fp32 on a GPU.


def assert_checkpoint_agrees(name, mode, **options):
    (model, reference), limit = reference_checkpoint(name), MODES[mode][1]
    # FP8 activations have an error of their own. A GGUF's `logits_act` is llama.cpp's.
    if mode == "default" and "logits_act" in reference and not name.startswith("gguf"):
        limit = 1.5 * error(reference["logits_act"], reference["logits"])
    assert_agrees(model, reference, mode, limit=limit, **OPTIONS | options)


@pytest.mark.parametrize("name", NAMES)
def test_defaults(name):
    """On a GPU, that means torch.compile and CUDA graphs."""
    assert_checkpoint_agrees(name, "default")


@pytest.mark.parametrize("name", [name for name in NAMES if name not in HAS_LATENT_ATTENTION])
def test_fp32(name):
    assert_checkpoint_agrees(name, "exact", enforce_eager=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["awq-qwen3moe-g128", "gguf-gpt-oss"])
def test_experts_in_host_memory(name, mode):
    assert_checkpoint_agrees(name, mode, lowbit={"weights": "keep", "experts": "cpu"})


@pytest.mark.parametrize("case", OLDER)
def test_other_families(tmp_path, case):
    family, format_, settings = OLDER[case]
    assert_agrees(
        tmp_path, write_model(tmp_path, family, format_, **settings), "default", **OPTIONS
    )


@pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
@pytest.mark.parametrize("loader", ["fastsafetensors", "instanttensor"])
def test_a_loader_that_reads_straight_to_the_gpu(loader):
    pytest.importorskip(loader)
    assert_checkpoint_agrees("gptq-4bit-g64-descact", "default", load_format=loader)


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("name", "split"), SPLITS)
def test_two_ranks(name, split):
    assert_checkpoint_agrees(name, "default", **split)


@pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
def test_deepseek_v32_is_served_on_every_gpu(tmp_path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("vLLM's sparse attention needs sm_90")
    # Each rank's share of an expert is a block and a half.
    sizes = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 192 * GPUS)
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16 * GPUS)
    config = DEEPSEEK_V32 | sizes | heads | {"vocab_size": 256 * GPUS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--load-format", "dummy", "--enforce-eager", "--skip-tokenizer-init"]
    flags += ["--tensor-parallel-size", str(GPUS), "--gpu-memory-utilization", "0.3"]
    with forked_server(tmp_path, *flags) as server:
        request = {"prompt": list(range(3, 200)), "max_tokens": 8, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=request).json()
        assert reply["usage"]["completion_tokens"] == 8
        assert "FAILED lowbit's self-check" not in server.log.read_text()
