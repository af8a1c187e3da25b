import psutil
import torch
from safetensors.torch import save_file

from vllm_plugin_lowbit.checkpoint.mapped_pages import MappedPages
from vllm_plugin_lowbit.checkpoint.weight_files import read_tensors


def test_only_a_files_pages_are_released_and_they_come_back(tmp_path):
    file, in_memory = tmp_path / "model.safetensors", torch.ones(1 << 20)
    save_file({"weight": in_memory}, file)
    mapped = read_tensors(file)["weight"]

    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(file))

    assert mapped.all()
    assert resident() >= mapped.nbytes
    MappedPages([mapped, in_memory]).release()
    assert resident() == 0
    assert mapped.all()
    assert in_memory.all()
