"""MTP layers and Gemma 4's assistant: they guess as the reference does, and change no answer."""

import shutil

import gguf
import pytest
import torch
import transformers

from tests.engine.test_speculation import FEW, REQUESTS, SQUEEZED
from tests.support import draft_layers, engine
from tests.support.adapters import request_for, write_adapter
from tests.support.commands import lowbit
from tests.support.draft_layers import (
    QWEN,
    Mtp,
    one_layer,
    write_gguf_with_mtp,
    write_with_assistant,
    write_with_mtp,
)
from tests.support.engine import in_fork, refusal
from tests.support.families import GEMMA_4_EXPERTS, GEMMA_4_SHARING
from tests.support.gguf_files import save
from tests.support.models import AWQ, BLOCK_FP8, edit_config, edit_tensors, sized, write_model
from tests.support.references import CHECKPOINTS
from tests.support.speculation import assert_same, prompts, without_drafts
from tests.support.tiny_server import forked_server
from tests.support.vision_models import IMAGE, PROMPT, write_vision_model

FIRST, SECOND = prompts(2, 70)
# The tokens are few, so that lookup's drafts are often kept. The last prompt is cached in part.
SAME_TOKENS = {"max_tokens": 14, "allowed_token_ids": [3, 4]}
ROUNDS = [[(FIRST, SAME_TOKENS), (SECOND, SAME_TOKENS)], [([*FIRST, 9, 8], SAME_TOKENS)]]


def assert_guesses_as(reference, model, **options):
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4} | options
    _, counted, found = in_fork(draft_layers.guesses, model, ROUNDS, **options)
    assert counted["accepted"]
    assert counted["cached"]
    assert {len(tokens) - length for tokens, length, _ in found} == {0, 1, 2}
    found = found[::2]
    expected = torch.stack([reference.logits(tokens, length) for tokens, length, _ in found])
    engine.assert_close([logits for *_, logits in found], expected)


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("family", "format_", "file", "options"),
    [
        ("qwen3_5_text", None, None, {}),
        ("qwen3_5_moe_text", AWQ, "mtp.safetensors", {}),
        ("qwen3_next", None, None, {}),
        ("glm4_moe", None, None, {"tensor_parallel_size": 2}),
        ("deepseek_v3", BLOCK_FP8, None, {}),
        ("deepseek_v32", None, None, {}),
    ],
)
def test_mtp_agrees_with_the_reference(tmp_path, family, format_, file, options):
    assert_guesses_as(write_with_mtp(tmp_path, family, format_, file), tmp_path, **options)


@pytest.mark.parametrize("beside", [None, "mtp-tiny-Q8_0.gguf"])
def test_mtp_in_gguf(tmp_path, beside):
    file = tmp_path / "tiny-Q8_0.gguf"
    assert_guesses_as(write_gguf_with_mtp(file, beside and tmp_path / beside), file)


@pytest.mark.each_vllm
def test_an_assistant_beside_its_model(tmp_path):
    model = tmp_path / "gemma"
    reference = write_with_assistant(model, tmp_path / "gemma-assistant", GEMMA_4_SHARING)
    assert_guesses_as(reference, model)


def test_an_assistant_in_gguf(tmp_path):
    model, own, file = tmp_path / "gemma", tmp_path / "helper", tmp_path / "helper.gguf"
    reference = write_with_assistant(model, own, GEMMA_4_SHARING)
    draft_layers.write_assistant_as_gguf(own, file)
    assert_guesses_as(reference, model, lowbit={"draft": str(file)})


def test_latent_attention_in_a_named_gguf(tmp_path):
    """The layer is the last of a file from llama.cpp's converter, under the next number."""
    model = CHECKPOINTS / "gguf-deepseek-v3" / "model.gguf"
    layer = {
        tensor.name.replace("blk.1.", "blk.2."): (tensor.data, tensor.tensor_type.name)
        for tensor in gguf.GGUFReader(model).tensors
        if tensor.name.startswith("blk.1.")
    }
    outer = {"eh_proj": torch.randn(32, 64), "enorm": torch.ones(32), "hnorm": torch.ones(32)}
    layer |= {f"blk.2.nextn.{name}.weight": (x.numpy(), "F32") for name, x in outer.items()}
    save(file := tmp_path / "layer.gguf", "deepseek2", {}, layer)
    rounds = [ROUNDS[0]]
    counted = assert_same(without_drafts(model, rounds), model, rounds, lowbit={"draft": str(file)})
    assert counted["drafted by draft_layers"]


def test_a_layer_that_gives_no_numbers_changes_nothing(tmp_path):
    write_with_mtp(tmp_path, "deepseek_v32")
    edit_tensors(tmp_path, lambda own: own["model.layers.2.hnorm.weight"].fill_(torch.nan))
    assert_same(without_drafts(tmp_path, [FEW]), tmp_path, [FEW])


def test_a_named_assistant_on_two_ranks(tmp_path):
    model, own = tmp_path / "gemma", tmp_path / "helper"
    reference = write_with_assistant(model, own, GEMMA_4_EXPERTS)
    assert_guesses_as(reference, model, lowbit={"draft": str(own)}, tensor_parallel_size=2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
def test_no_bit_changes_in_mixed_batches_or_under_preemption(tmp_path, family):
    if family == "gemma4_text":
        write_with_assistant(tmp_path, tmp_path / "assistant", GEMMA_4_SHARING)
    else:
        write_with_mtp(tmp_path, family)
    options = SQUEEZED | {"max_model_len": 128, "max_num_seqs": 4, "dtype": "bfloat16"}
    options |= {"num_gpu_blocks_override": {"deepseek_v3": 14}.get(family, 20)}
    options |= {"kv_cache_dtype": "fp8"} if family == "deepseek_v3" else {}
    rounds = [REQUESTS, FEW]
    counted = assert_same(without_drafts(tmp_path, rounds, **options), tmp_path, rounds, **options)
    assert counted["preempted"]
    assert counted["drafted by draft_layers"]


def test_with_adapters(tmp_path):
    write_with_mtp(model := tmp_path / "model", "qwen3_5_text")
    write_adapter(model, tmp_path, torch.arange(5))
    options = {"enable_lora": True, "adapters": [request_for(tmp_path), None] * 2}
    options["enable_prefix_caching"] = False  # States then lie in blocks of another kind.
    counted = assert_same(without_drafts(model, [FEW], **options), model, [FEW], **options)
    assert counted["drafted by draft_layers"]


def test_with_an_image_and_a_grammar(tmp_path):
    from vllm.sampling_params import StructuredOutputsParams

    write_vision_model(model := tmp_path / "model", "qwen3.5")
    write_with_mtp(tmp_path / "text", "qwen3_5_text", file="mtp.safetensors")
    shutil.copy(tmp_path / "text" / "mtp.safetensors", model)
    grammar = {"structured_outputs": StructuredOutputsParams(regex="[ab]{30}"), "max_tokens": 25}
    rounds = [[({"prompt": PROMPT, "multi_modal_data": {"image": IMAGE}}, {}), ("a", grammar)]]
    options = {"skip_tokenizer_init": False, "max_model_len": 256}
    counted = assert_same(without_drafts(model, rounds, **options), model, rounds, **options)
    assert counted["drafted by draft_layers"]


def train(folder):
    """Each text follows one of two cycles of the tokens, which its first token names."""
    torch.manual_seed(0)
    family, size = "qwen3_5_text", 64
    served, block = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **sized(**settings, vocab_size=size))
        )
        for settings in (QWEN, one_layer(family))
    )
    mtp, cycles = Mtp(served, block.model), torch.rand(2, size - 8).argsort() + 8
    optimizer = torch.optim.Adam(mtp.parameters(), 4e-3)
    for _ in range(150):
        kinds, starts = torch.randint(2, (16, 1)), torch.randint(size, (16, 1))
        tokens = torch.cat([kinds + 3, cycles[kinds, (starts + torch.arange(24)) % (size - 8)]], 1)
        hidden = served.model(tokens[:, :-1]).last_hidden_state
        ahead = mtp(hidden[:, :-1], tokens[:, 1:-1])
        further = mtp(ahead[:, :-1], tokens[:, 2:-1])  # So that it learns to follow itself.
        logits = served.lm_head(torch.cat([hidden[:, 1:], ahead, further], 1))
        targets = torch.cat([tokens[:, 2:], tokens[:, 2:], tokens[:, 3:]], 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, targets).backward()
        optimizer.step()
    served.save_pretrained(folder)
    block.save_pretrained(folder / "block")
    tensors = draft_layers.stored_tensors(family, folder / "block", mtp)
    edit_tensors(folder, lambda own: own.update(tensors))


@pytest.mark.slow
def test_most_drafts_of_a_trained_layer_are_kept(tmp_path):
    train(tmp_path)
    settings = [{}, {"temperature": 1, "seed": 1}, {"temperature": 0.8, "top_k": 9, "seed": 2}]
    rounds = [[([3 + n % 2, 20 + n], {"max_tokens": 22} | own)] for n, own in enumerate(settings)]
    flag = {"method": "mtp", "num_speculative_tokens": 3}
    counted = assert_same(
        without_drafts(tmp_path, rounds), tmp_path, rounds, speculative_config=flag
    )
    assert counted["accepted by draft_layers"] > 0.8 * counted["drafted by draft_layers"] > 30


def test_the_summary_names_them_and_a_misfit_is_left_out(tmp_path):
    write_with_mtp(tmp_path, "glm4_moe")
    with forked_server(tmp_path, "--skip-tokenizer-init") as server:
        assert "and from the MTP layer in model.safetensors" in server.log.read_text()
    misfit = "model.layers.2.self_attn.o_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({misfit: torch.ones(3, 3)}))
    with forked_server(tmp_path, "--skip-tokenizer-init") as server:
        log = server.log.read_text()
        assert f"goes without the MTP layer in model.safetensors. {misfit} has shape" in log
        assert "speculation is on, from the text so far\n" in log
        assert server.http.post("/v1/completions", json={"prompt": FIRST}).status_code == 200
    assert misfit in refusal(tmp_path, speculative_config={"method": "mtp"})
    edit_config(tmp_path, num_nextn_predict_layers=0)
    edit_tensors(tmp_path, lambda own: [own.pop(name) for name in list(own) if ".2." in name])
    assert "no such layer" in refusal(tmp_path, speculative_config={"method": "deepseek_mtp"})


def has_layers(model, free=None, **options):
    from vllm_plugin_lowbit.serving.setup import engine_config

    if free is not None:
        engine_config.check_room = lambda *_: free
    llm = engine.start(model, **options)
    return engine.runner_of(llm).layers is not None


def test_they_are_not_loaded_when_unwanted_or_short_of_memory(tmp_path):
    write_with_mtp(tmp_path, "qwen3_5_text")
    assert not in_fork(has_layers, tmp_path, lowbit={"speculation": "off"})
    assert not in_fork(has_layers, tmp_path, speculative_config={"method": "ngram"})
    assert not in_fork(has_layers, tmp_path, free=100_000)
    assert in_fork(has_layers, tmp_path, free=1_000_000)


@pytest.mark.parametrize("format_", [AWQ, None], ids=["merged", "rounded"])
def test_an_export_keeps_them_and_inspect_counts_them(tmp_path, format_):
    model, out, adapter = tmp_path / "model", tmp_path / "out", tmp_path / "adapter"
    reference = write_with_mtp(model, "qwen3_5_text", format_, "mtp.safetensors")
    write_adapter(model, adapter, torch.arange(5))
    lowbit("export", model, out, *(["--adapter", adapter] if format_ else []))
    reference.served = draft_layers.load(out)
    assert_guesses_as(reference, out)
    stored = (model / "mtp.safetensors").stat().st_size
    assert 0.3 * stored < lowbit("inspect", out, "--json")["draft_layer_bytes"] < stored


def guesses_of_a_short_head(model):
    from vllm_plugin_lowbit.checkpoint import draft_layers as stored
    from vllm_plugin_lowbit.serving.cpu.speculation.draft_head import DraftHead, Sampling, look_up

    stored.COMMON_TOKENS, stored.COMMON_WEIGHTS = 70, 0
    llm = engine.start(model)
    network = engine.runner_of(llm).model
    head, chosen = DraftHead(network, 200, usual=[199]), []
    own, rows = head.no_rows(), look_up(network.lm_head, torch.arange(200))
    for tokens in (range(60, 80), range(60, 150)):
        head.follow(own, list(tokens))
        for sampling in (Sampling(0, 0, 1, 0), Sampling(0.01, 5, 0.9, 1)):
            guessed = [head.choose(row[None], own, sampling, 9)[0] for row in rows]
            chosen.append([token for token in range(200) if guessed[token] == token])
    return chosen


def test_a_head_keeps_the_common_tokens_and_the_requests_own(tmp_path):
    write_model(tmp_path)
    expected = [[*range(80), 199]] * 2 + [[*range(150), 199]] * 2
    assert in_fork(guesses_of_a_short_head, tmp_path) == expected
