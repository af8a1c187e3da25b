import random
import resource
import shutil
import struct
import time

import gguf
import numpy as np
import psutil
import pytest

from tests.support.engine import in_fork
from tests.support.gguf_files import convert, save, write_gguf
from tests.support.models import write_model
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.formats import CheckpointError

WIDE = {"intermediate_size": 256, "head_dim": 64}
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *"abcdefg"],
    "tokenizer.ggml.scores": [0.0] * 10,
    "tokenizer.ggml.token_type": [2, 3, 3] + [1] * 7,
    "tokenizer.ggml.bos_token_id": 1,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_model(folder, num_hidden_layers=1)
    return convert(folder, lambda name: "Q4_0")[1:3]


@pytest.fixture
def write(tmp_path, source):
    def write(metadata=None, tensors=None, architecture="llama", **options):
        kept = {name: tensor for name, tensor in (source[1] | (tensors or {})).items() if tensor}
        save(
            tmp_path / "m.gguf",
            architecture,
            source[0] | VOCABULARY | (metadata or {}),
            kept,
            **options,
        )
        return tmp_path / "m.gguf"

    return write


def floats(*shape):
    return np.ones(shape, np.float32), "F32"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"llama.block_count": None}}, "has no llama.block_count"),
        ({"metadata": {"llama.block_count": 2}}, "has no blk.1.attn_q.weight"),
        ({"metadata": {"llama.block_count": 1 << 24}}, "blocks, but only 12 tensors"),
        (
            {"metadata": {"llama.context_length": (1 << 31) - 1}},
            "llama.context_length = 2147483647",
        ),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "4 heads over 3 key heads"),
        ({"metadata": {"llama.feed_forward_length": 64}}, r"ffn_gate.weight as \[192, 128\]"),
        ({"metadata": {"llama.rope.scaling.type": "new"}}, "llama.rope.scaling.type = 'new'"),
        ({"metadata": {"llama.attention.temperature_scale": 0.1}}, "temperature_scale = 0.1"),
        ({"tensors": {"output_norm.weight": None}}, "has no output_norm.weight"),
        (
            {"tensors": {"blk.0.ffn_norm.bias": floats(128)}},
            "ffn_norm.bias', which would be left unused",
        ),
        ({"tensors": {"rope_freqs.weight": floats(5)}}, "needs 16 positive factors"),
        ({"tensors": {"output.weight": (np.ones((200, 128), np.int8), "I8")}}, "has the type I8"),
        (
            {"metadata": {"llama.rope.scaling.yarn_attn_factor": 0.9}},
            "cannot map.*--hf-config-path",
        ),
        ({"tensors": {"blk.0.ffn_gate.0.weight": floats(192, 128)}}, "obsolete"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_by_name(write, changes, message):
    with pytest.raises(CheckpointError, match=message):
        GgufModel(write(**changes)).config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"<html>Not found</html>", "magic"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_what_a_failed_download_leaves(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"m.gguf is .*{message}"):
        GgufModel(tmp_path / "m.gguf")


def test_any_part_opens_the_whole_and_a_missing_one_is_named(write, tmp_path):
    whole = dict(GgufModel(write()).tensors())
    write(split_max_tensors=5)
    parts = sorted(tmp_path.glob("m-*"))
    assert len(parts) == 3
    for part in parts:
        found = dict(GgufModel(part).tensors())
        assert list(found) == list(whole)
        assert all(found[name].equal(whole[name]) for name in whole)
    with pytest.raises(CheckpointError, match="must keep names like"):
        GgufModel(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    with pytest.raises(CheckpointError, match=r"m-00002-of-00003\.gguf is not beside it"):
        GgufModel(parts[2])


def test_a_file_of_few_bits_loses_nothing_and_keeps_its_size(tmp_path):
    write_gguf(tmp_path / "m.gguf", kind_of=lambda name: "IQ1_S", hidden_size=256, **WIDE)
    model = GgufModel(tmp_path / "m.gguf")
    assert model.warning() is None
    assert 0.9 * model.stored_bytes < model.held_bytes <= model.stored_bytes


@pytest.mark.parametrize("number", [99, 139, 31])
def test_an_unknown_type_is_not_called_damage(write, number):
    path = write()
    fields = {tensor.name: tensor.field for tensor in gguf.GGUFReader(path, "r+").tensors}
    fields["output.weight"].parts[4][0] = number
    with pytest.raises(
        CheckpointError, match=f"output.weight.*unknown ggml type {number}"
    ) as error:
        GgufModel(path)
    assert "damaged" not in str(error.value)
    assert "again" not in str(error.value)


def test_a_fork_that_gives_a_types_number_to_smaller_blocks_is_refused(write):
    path = write()
    fields = {tensor.name: tensor.field for tensor in gguf.GGUFReader(path, "r+").tensors}
    fields["blk.0.attn_q.weight"].parts[4][0] = gguf.GGMLQuantizationType.F32
    with pytest.raises(CheckpointError, match=r"attn_q.weight' in fewer bytes than F32.*fork"):
        GgufModel(path)


def test_llama_3s_factors_become_its_rule(tmp_path):
    rule = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    rule |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    write_gguf(tmp_path / "m.gguf", rope_parameters=rule, max_position_embeddings=16384)
    assert GgufModel(tmp_path / "m.gguf").config()["rope_parameters"] == pytest.approx(rule)


@pytest.mark.parametrize(
    ("context", "scaling"),
    [(32768, {"rope_type": "default"}), (131072, {"rope_type": "linear", "factor": 8})],
)
def test_gemma_3_as_ollama_writes_it(tmp_path, context, scaling):
    write_model(tmp_path, "gemma3_text", max_position_embeddings=context, vocab_size=9)
    _, metadata, tensors, _ = convert(tmp_path, lambda name: "F16")
    del metadata["gemma3.rope.freq_base"], metadata["gemma3.attention.layer_norm_rms_epsilon"]
    metadata |= VOCABULARY | {"gemma3.rope.global.freq_base": 5e5}
    save(
        tmp_path / "m.gguf",
        "gemma3",
        metadata,
        tensors | {"v.patch_embedding.weight": floats(2, 32)},
    )
    model = GgufModel(tmp_path / "m.gguf")
    assert model.config()["rope_parameters"]["full_attention"] == {"rope_theta": 5e5} | scaling
    assert model.config()["rms_norm_eps"] == 1e-6
    assert model.tokenizer().encode("ab") == [1, 3, 4]
    assert len(model.tokenizer()) == 9


def mutations(data, header):
    """Each with whether it must be refused."""
    chosen = random.Random(0)
    for _ in range(60):
        yield data[: chosen.randrange(chosen.choice([header, len(data) - 32]))], True
    for _ in range(900):
        size = chosen.choice("IQ")
        number = chosen.choice([0, 1 << 20, 1 << 24, 1 << 31, 1 << 40, 1 << 63, -1])
        absurd = struct.pack(f"<{size}", number % 256 ** struct.calcsize(size))
        place = chosen.randrange(header)
        yield data[:place] + absurd + data[place + len(absurd) :], False


def outcomes_under_a_memory_cap(path):
    data, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    GgufModel(path).tokenizer()  # Its imports and threads come before the cap.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20), -1))
    refused, slowest = 0, 0
    for number, (mutated, must_be_refused) in enumerate(mutations(data, int(header))):
        file, start = path.with_name(f"{number}.gguf"), time.process_time()
        file.write_bytes(mutated)
        try:
            model = GgufModel(file)
            model.config(), model.token_ids, model.tokenizer(), list(model.tensors())
            assert not must_be_refused
        except CheckpointError as error:
            assert file.name in str(error)  # noqa: PT017
            refused += 1
        slowest = max(slowest, time.process_time() - start)
        file.unlink()
    return refused, slowest


def test_mutations_end_in_a_clear_error_or_a_usable_model(write):
    refused, slowest = in_fork(outcomes_under_a_memory_cap, write())
    assert refused > 700
    assert slowest < 5
