"""While it makes a config, the engine opens a model once. It keeps nothing for the next one."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.engine import in_fork, start
from tests.support.gguf_files import write_gguf
from tests.support.models import write_model


def count_openings_then_damage(model, weights):
    from vllm.engine.arg_utils import EngineArgs

    from vllm_plugin_lowbit.checkpoint import weight_files
    from vllm_plugin_lowbit.checkpoint.gguf import container

    def configure():
        arguments = EngineArgs(str(model), quantization="lowbit", skip_tokenizer_init=True)
        return arguments.create_engine_config()

    with (
        mock.patch.object(weight_files, "safe_open", wraps=weight_files.safe_open) as folders,
        mock.patch.object(container, "_Reader", wraps=container._Reader) as ggufs,
    ):
        configure()
    is_mapped = str(weights) in Path("/proc/self/maps").read_text()
    weights.write_bytes(weights.read_bytes()[:-1000])
    with pytest.raises(ValueError, match="truncated"):
        configure()
    return folders.call_count + ggufs.call_count, is_mapped


def test_a_folder_whose_head_is_tied(tmp_path):
    write_model(tmp_path, tie_word_embeddings=True)
    weights = tmp_path / "model.safetensors"
    assert in_fork(count_openings_then_damage, tmp_path, weights) == (1, False)


def test_a_gguf(tmp_path):
    write_gguf(file := tmp_path / "m.gguf")
    assert in_fork(count_openings_then_damage, file, file) == (1, False)


def devices_of_transformers_layers(model):
    devices = set()
    torch.nn.Linear.reset_parameters = lambda self: devices.add(self.weight.device.type)
    start(model)
    return devices


def test_the_model_that_gives_a_ggufs_shapes_takes_no_memory(tmp_path):
    write_gguf(file := tmp_path / "model.gguf")
    assert in_fork(devices_of_transformers_layers, file) == {"meta"}
