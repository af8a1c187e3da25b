"""`make gpu-smoke`: the engine on the GPU backend. It needs vLLM, and a GPU or the emulator."""

import json

import pytest
import torch

from tests.support.engine import MODES, assert_agrees, error
from tests.support.families import OLDER
from tests.support.models import DEEPSEEK_V32, write_model
from tests.support.references import FOLDERS, SPLITS, reference_checkpoint
from tests.support.server import serve

GPUS = torch.cuda.device_count()
OPTIONS = {
    "lowbit": {"weights": "keep"},
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 64 << 20,
    "enforce_eager": GPUS == 0,  # The step plan knows only the CPU's kernels.
}
# These are there for their families, not for their formats.
FAMILIES = ("gguf-gemma4", "gguf-gpt-oss", "gguf-qwen3.5", "mlx-deepseek", "mlx-qwen3-next")
NAMES = [name for name in FOLDERS if not name.startswith(FAMILIES)]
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


@pytest.mark.parametrize("case", OLDER)
def test_other_families(tmp_path, case):
    family, format_, settings = OLDER[case]
    assert_agrees(
        tmp_path, write_model(tmp_path, family, format_, **settings), "default", **OPTIONS
    )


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
    with serve(tmp_path, tmp_path / "log", *flags, "--tensor-parallel-size", str(GPUS)) as client:
        reply = client.completions.create(
            model=str(tmp_path),
            prompt=list(range(3, 200)),
            max_tokens=8,
            extra_body={"ignore_eos": True},
        )
    assert reply.usage.completion_tokens == 8
    assert "FAILED its self-check" not in (tmp_path / "log").read_text()
