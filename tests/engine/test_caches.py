"""`weight_cache` and `prompt_cache` spare a restart its work, and change no bit of an answer."""

import shutil
import stat
import threading

import pytest
import torch
from PIL import ImageOps

from tests.support import families
from tests.support.adapters import edited_copy, request_for, write_adapter
from tests.support.caches import (
    block_files,
    both_caches,
    running,
    tokens,
    uncached,
    weight_files,
)
from tests.support.draft_layers import write_with_mtp
from tests.support.engine import in_fork, refusal
from tests.support.gguf_files import write_gguf
from tests.support.models import AWQ, GPTQ, edit_config, edit_tensors, write_model
from tests.support.vision_models import IMAGE, PROMPT, write_vision_model

SLOW, EACH_VLLM = pytest.mark.slow, pytest.mark.each_vllm
PROMPT_IDS = tokens(200)
# Each with the options of its engine.
KINDS = {
    "sliding and shared": ("gemma4_text", None, families.GEMMA_4_SHARING, {}),
    "recurrent": ("qwen3_5_text", AWQ, families.LINEAR_ATTENTION, {}),
    "fp8": ("qwen3_moe", GPTQ, families.EXPERTS, {"kv_cache_dtype": "fp8"}),
    "latent and sparse": ("deepseek_v32", None, families.SPARSE, {}),
    "tensor parallel": ("llama", AWQ, {}, {"tensor_parallel_size": 2}),
    "pipeline": ("lfm2", None, families.LFM2, {"pipeline_parallel_size": 2}),
}


def restart(model, folder, options):
    (expected,) = uncached(model, PROMPT_IDS, **options)
    with running(model, both_caches(folder), **options) as first:
        assert first.ask(PROMPT_IDS) == (expected, 0)
    files = {file: file.stat().st_mtime_ns for file in weight_files(folder)}
    with running(model, both_caches(folder), **options) as second:
        answer = second.ask(PROMPT_IDS)
    assert answer.bits == expected
    assert answer.reused >= len(PROMPT_IDS) - 16
    assert files
    assert files == {file: file.stat().st_mtime_ns for file in weight_files(folder)}
    return first.converted, second.converted


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("sliding and shared", marks=EACH_VLLM),
        pytest.param("recurrent", marks=EACH_VLLM),
        *(pytest.param(kind, marks=SLOW) for kind in list(KINDS)[2:]),
    ],
)
def test_a_restart_finds_its_weights_and_every_kind_of_block(tmp_path, kind):
    family, format_, settings, options = KINDS[kind]
    write_model(model := tmp_path / "model", family, format_, **settings)
    _, converted = in_fork(restart, model, tmp_path, options)
    assert converted == 0
    for path in (tmp_path / "prompts", *(tmp_path / "prompts").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def answer_and_conversions(model, folder):
    with running(model, {"weight_cache": str(folder)}) as engine:
        return engine.ask(PROMPT_IDS[:9]), engine.converted


def test_another_process_gets_the_codebooks_too(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    write_gguf(file := tmp_path / "m.gguf", kind_of=lambda name: "IQ2_XXS", **sizes)
    (first, _), second = (in_fork(answer_and_conversions, file, tmp_path) for _ in range(2))
    assert second == (first, 0)


@SLOW
def test_the_keys_of_draft_layers_are_kept_too(tmp_path):
    write_with_mtp(model := tmp_path / "model", "qwen3_5_text")
    in_fork(restart, model, tmp_path, {})
    in_fork(draft_keys_come_back, model, tmp_path)


def draft_keys_come_back(model, folder):
    with running(model, both_caches(folder)) as engine:
        config = engine.llm.llm_engine.vllm_config
        (name,) = set(config.compilation_config.static_forward_context) - set(own_layers(engine))
        keys = config.compilation_config.static_forward_context[name].kv_cache
        before = keys.flatten(1).any(1).sum()
        assert engine.ask(PROMPT_IDS, length=1).reused
        assert keys.flatten(1).any(1).sum() >= before + len(PROMPT_IDS) // keys.shape[-2]


def own_layers(engine):
    return engine.llm.apply_model(lambda model: [name for name, _ in model.named_modules()])[0]


def change_what_the_bits_depend_on(model, folder):
    from vllm_plugin_lowbit.kernels.cpu.library import native
    from vllm_plugin_lowbit.serving.loading import identity

    def is_all_new(weights_too=True, **lowbit):
        (expected,) = uncached(model, PROMPT_IDS, lowbit=lowbit)
        with running(model, both_caches(folder, **lowbit)) as engine:
            assert engine.ask(PROMPT_IDS) == (expected, 0)
            assert bool(engine.converted) == weights_too

    is_all_new()
    is_all_new(weights="int4")
    edit_config(model, rms_norm_eps=0.1)
    is_all_new()
    stored, name = model / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    shutil.copy2(stored, folder / "before")
    edit_tensors(model, lambda tensors: tensors[name][77:78].neg_())
    shutil.copystat(folder / "before", stored)  # It has the same size too.
    is_all_new()
    identity.of_build = lambda: "another"
    is_all_new()
    assert len(weight_files(folder)) == 2  # A stale one is replaced.
    if native.active_isa() != "generic":
        native.select_isa("generic")
        is_all_new(weights_too=False)


def test_nothing_is_reused_after_a_change(tmp_path):
    write_model(model := tmp_path / "model")
    in_fork(change_what_the_bits_depend_on, model, tmp_path)


def change_the_request(model, folder):
    adapter, options = folder / "adapter", {"enable_lora": True, "max_lora_rank": 8}
    salted = {"prompt_token_ids": PROMPT_IDS, "cache_salt": "mine"}
    with running(model, both_caches(folder), **options) as engine:
        adapted = engine.ask(PROMPT_IDS, request_for(adapter))
        assert engine.ask(salted).reused == 0
    with running(model, both_caches(folder), **options) as engine:
        assert engine.ask(PROMPT_IDS, request_for(adapter)) == (adapted.bits, 192)
        assert engine.ask(PROMPT_IDS).reused == 0
        assert engine.ask(salted | {"cache_salt": "yours"}).reused == 0
        assert engine.ask(salted).reused == 192
    edited_copy(adapter, folder / "other", lambda all_: {k: v * 2 for k, v in all_.items()})
    shutil.copytree(folder / "other", adapter, dirs_exist_ok=True)
    with running(model, both_caches(folder), **options) as engine:
        assert engine.ask(PROMPT_IDS, request_for(adapter)).reused == 0


@SLOW
def test_adapters_and_salts_have_entries_of_their_own(tmp_path):
    write_model(model := tmp_path / "model")
    write_adapter(model, tmp_path / "adapter", torch.arange(3, 9))
    in_fork(change_the_request, model, tmp_path)


def change_the_image(model, folder):
    def showing(image):
        media = {"multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": "mine"}}
        return {"prompt": PROMPT + " Say." * 20} | media

    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    answers = []
    for image in (IMAGE, ImageOps.flip(IMAGE), IMAGE):
        with running(model, both_caches(folder), **options) as engine:
            answers.append(engine.ask(showing(image)))
    first, flipped, again = answers
    assert flipped.bits != first.bits == again.bits
    assert flipped.reused == 0 < again.reused


@SLOW
def test_an_image_is_known_by_its_pixels_and_not_by_its_name(tmp_path):
    write_vision_model(model := tmp_path / "model", "qwen3.5")
    in_fork(change_the_image, model, tmp_path)


def evict(model, folder):
    from vllm_plugin_lowbit.serving.cpu.prompt_cache.folder import PromptFolder

    prompts, limit = [tokens(200, seed) for seed in range(4)], 330_000  # For three of them.
    expected = uncached(model, *prompts)
    (others := folder / "prompts" / "lowbit-prompts" / "notes.block").parent.mkdir(parents=True)
    others.write_bytes(bytes(limit))
    # The disk is so slow that each prompt's blocks are used again before they are written.
    disk_is_ready, write = threading.Event(), PromptFolder.write
    PromptFolder.write = lambda *arguments: disk_is_ready.wait() and write(*arguments)
    options = both_caches(folder, prompt_cache_gb=limit / 1e9)
    with running(model, options, num_gpu_blocks_override=10) as engine:
        try:
            assert [engine.ask(prompt) for prompt in prompts[:3]] == [(x, 0) for x in expected[:3]]
        finally:
            disk_is_ready.set()
        # The fourth takes the place of the second, since the first has been used again.
        for number, reused in ((2, 192), (1, 192), (2, 192), (0, 192), (3, 0), (0, 192), (1, 0)):
            engine.flush()
            assert engine.ask(prompts[number]) == (expected[number], reused)
            engine.flush()
            held = sum(file.stat().st_size for file in block_files(folder) if file != others)
            assert held <= limit
    assert others.exists()


@EACH_VLLM
def test_evicted_blocks_come_back_and_the_folder_keeps_to_its_limit(tmp_path):
    write_model(model := tmp_path / "model")
    in_fork(evict, model, tmp_path)


def test_what_cannot_work_is_refused(tmp_path):
    write_model(tmp_path)
    file = str(tmp_path / "config.json")
    assert "not a folder" in refusal(tmp_path, lowbit={"weight_cache": file})
    kept = {"prompt_cache": str(tmp_path / "prompts")}
    assert "prefix cache" in refusal(tmp_path, lowbit=kept, enable_prefix_caching=False)
