"""Q1_0 and Q2_0, which the `gguf` package does not decode, from a file to an answer and back."""

import torch

from tests.support.engine import assert_agrees
from tests.support.gguf_files import write_gguf
from tests.support.loading import assert_loads
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.merging import Kind, write_merged


def test_a_file_of_both_is_served_and_copied(tmp_path):
    file, copy = tmp_path / "m.gguf", tmp_path / "copy.gguf"
    reference = write_gguf(
        file, kind_of=lambda name: "Q1_0" if "attn" in name else "Q2_0", intermediate_size=256
    )
    assert_agrees(file, reference, "exact")
    assert_loads(file, reference)
    write_merged(copy, Container(file), {}, {}, Kind.Q8_0)
    before, after = (Container(path).tensors for path in (file, copy))
    assert all(torch.equal(before[name].dequantize(), after[name].dequantize()) for name in before)
