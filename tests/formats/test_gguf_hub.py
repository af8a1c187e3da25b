"""Which file `owner/repo:TAG` means. The engine's tests download one from a mock of the hub."""

from functools import partial

import pytest
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from vllm_plugin_lowbit.checkpoint.gguf import hub
from vllm_plugin_lowbit.checkpoint.gguf.companions import named_for
from vllm_plugin_lowbit.checkpoint.gguf.vision.finding import is_mmproj
from vllm_plugin_lowbit.checkpoint.opening import find_lone_file
from vllm_plugin_lowbit.formats import CheckpointError

KINDS = ("mtp", "dflash", "eagle3", "dspark", "mmproj", "imatrix")
COMPANIONS = [f"{kind}-Tiny-Q8_0.gguf" for kind in KINDS]


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (
            "Tiny-Q8_0.gguf",
            ["Tiny-imatrix-Q8_0.gguf", "MTP/Tiny-Q8_0.gguf", "Tiny.mmproj-Q8_0.gguf"],
        ),
        ("Tiny-MTP-Q8_0.gguf", ["Tiny-MTP-dflash-Q8_0.gguf"]),
    ],
)
def test_the_model_is_chosen_over_its_companions(monkeypatch, model, others):
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: [*COMPANIONS, *others, model])
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file, **__: file)
    assert str(find_lone_file("owner/repo:Q8_0")) == model


def test_a_companion_alone_is_no_model(monkeypatch):
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: COMPANIONS)
    with pytest.raises(CheckpointError, match="has 0 GGUF models"):
        find_lone_file("owner/repo:Q8_0")


@pytest.mark.parametrize("failure", [OfflineModeIsEnabled, httpx.ConnectError])
def test_without_the_hub_its_cache_serves(monkeypatch, tmp_path, failure):
    def fail(*_, **__):
        raise failure("no network")

    monkeypatch.setattr(hub, "list_repo_files", fail)
    snapshot = tmp_path / "models--owner--repo" / "snapshots" / ("1" * 40)
    snapshot.mkdir(parents=True)
    for name in ("Tiny-Q8_0.gguf", *COMPANIONS):
        (snapshot / name).write_text(name)
    assert find_lone_file("owner/repo:q8_0", cache=tmp_path) == snapshot / "Tiny-Q8_0.gguf"
    tower = hub.download_first(
        partial(named_for, "Tiny.gguf", is_mmproj), "owner/repo", None, None, tmp_path
    )
    assert tower == snapshot / "mmproj-Tiny-Q8_0.gguf"
    with pytest.raises(CheckpointError, match=r"no GGUF of owner/repo .*'Q4_0'.*no network"):
        find_lone_file("owner/repo:Q4_0", cache=tmp_path)
