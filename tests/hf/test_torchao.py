import importlib.util
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.engine import error
from tests.support.references import extras, reference_checkpoint
from tests.support.torchao_files import save_torchao
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.checkpoint.torchao import TorchaoFile
from vllm_plugin_lowbit.formats import CheckpointError

LAYERS = ["model.first", "model.second", "head"]


def network(width=16):
    body = OrderedDict(
        first=nn.Linear(8, width),
        norm=nn.LayerNorm(width),
        drop=nn.Dropout(),
        second=nn.Linear(width, 8),
    )
    return nn.Sequential(OrderedDict(model=nn.Sequential(body), head=nn.Linear(8, 4, bias=False)))


def load(path, base=network, **options):
    return hf.load_torchao_fp8_static_model(
        ckpt_path=path, base_model_or_factory=base, **{"device": "cpu"} | options
    )


def packed_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, hf.PackedLinear)]


@pytest.fixture
def original():
    return network().eval()


@pytest.fixture
def save(tmp_path, original):
    return lambda **changes: save_torchao(tmp_path / "model.pt", original, LAYERS, **changes)


@pytest.mark.parametrize(
    "name",
    ["torchao015-e5m2", *extras("torchao015-e4m3", "torchao015-e4m3-noprefix", "torchao018-e4m3")],
)
def test_files_of_old_and_new_releases_load_without_torchao(name):
    file, reference = reference_checkpoint(name)
    config = AutoConfig.from_pretrained(file.parent)
    model = load(file, lambda: AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    assert importlib.util.find_spec("torchao") is None
    assert len(packed_layers(model)) == (15 if "e5m2" in name else 14)
    with torch.no_grad():
        assert error(model(reference["input_ids"][None]).logits[0], reference["logits"]) < 1e-4


@pytest.mark.parametrize("is_factory", [True, False])
def test_any_module_comes_back_packed_and_in_eval_mode(save, original, is_factory):
    base, x = network if is_factory else network(), torch.randn(2, 3, 8)
    model = load(str(save()), base)
    assert is_factory or model is base
    assert packed_layers(model) == LAYERS
    assert isinstance(model.head, nn.Linear)
    assert not any(layer.training for layer in model.modules())
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(
        model.bfloat16()(x.bfloat16()).float(), original(x), rtol=0, atol=0.03
    )


def test_a_module_that_reads_a_layers_weight_itself(tmp_path):
    def block():
        return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    original, x = block(), torch.randn(2, 5, 16)
    file = save_torchao(tmp_path / "model.pt", original, ["self_attn.out_proj", "linear1"])
    with torch.no_grad():
        torch.testing.assert_close(load(file, block)(x), original(x))


@pytest.mark.parametrize(
    ("names", "packed"),
    [
        (["first", "second", "head"], LAYERS),
        (["model.model.first", "model.model.second", "model.head"], LAYERS),
        (["model.second", "unknown"], ["model.second"]),
    ],
)
def test_names_may_lack_or_add_a_prefix_and_layers_without_a_scale_stay_floats(
    save, original, names, packed
):
    file, x = (
        save(act_scales={name: torch.tensor([0.25]).bfloat16() for name in names}),
        torch.randn(3, 8),
    )
    model = load(file)
    assert packed_layers(model) == packed
    assert {weight.input_scale for weight in TorchaoFile(file).quantized.values()} == {0.25}
    torch.testing.assert_close(model(x), original(x))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, "torch.float8_e4m3fn", "e4m3fn"])
def test_the_dtype_or_its_name(save, dtype):
    assert packed_layers(load(save(fp8_dtype=dtype))) == LAYERS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"act_scales": None}, "no 'act_scales'. It holds 'state_dict', 'fp8_dtype'"),
        ({"act_scales": [1.0]}, "no dict by name"),
        ({"act_scales": {"x.y": 1.0}}, "They name 'x.y', and the layers are 'model.first'"),
        ({"act_scales": {"head": "big"}}, "'big' in act_scales for head"),
        (
            {"act_scales": {"head": float("nan")}},
            "head.input_scale holds values that are not finite",
        ),
        ({"act_scales": {"head": 0}}, "should be positive"),
        ({"fp8_dtype": torch.int8}, "torch.int8, but lowbit reads torch.float8_e4m3fn"),
        ({"fp8_dtype": "float8_e5m2"}, "model.first.weight is torch.float8_e4m3fn"),
    ],
)
def test_a_file_that_is_wrong_is_refused_with_examples(save, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load(save(**changes))


def test_strict_names_both_sides_and_leaves_the_module_alone(save):
    base = network()
    base.model.norm, base.extra = nn.Identity(), nn.LayerNorm(4)
    before = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    with pytest.raises(
        CheckpointError, match=r"Missing: 'extra.weight'.*Unexpected: 'model.norm.weight'"
    ):
        load(save(), base)
    torch.testing.assert_close(dict(base.state_dict()), before, rtol=0, atol=0)
    assert packed_layers(load(save(), base, strict=False)) == LAYERS


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (lambda: network(24), "has shape"),
        (lambda: nn.Sequential(nn.Linear(8, 8)), "It has 'model.first'.*has '0'"),
    ],
)
def test_another_model_is_refused_even_if_not_strict(save, base, message):
    with pytest.raises(CheckpointError, match=message):
        load(save(), base, strict=False)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_do_more_than_multiply_are_kept(tmp_path):
    def unusual():
        layers = nn.Sequential(Doubled(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        layers[1].register_forward_hook(lambda layer, inputs, out: -out)
        layers[2].gain = nn.Parameter(torch.rand(8))
        return layers

    original, x = unusual(), torch.randn(3, 8)
    model = load(save_torchao(tmp_path / "model.pt", original, list("0123")), unusual)
    assert packed_layers(model) == ["3"]
    assert torch.equal(model[2].gain, original[2].gain)
    torch.testing.assert_close(model(x), original(x))


def test_a_rounded_head_without_a_scale_leaves_its_tied_embedding_alone(tmp_path):
    def layers(is_tied=True):
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
        model[2].weight = model[0].weight if is_tied else nn.Parameter(model[0].weight.clone())
        return model

    original, ids = layers(is_tied=False), torch.arange(9)
    model = load(
        save_torchao(tmp_path / "model.pt", original, ["1", "2"], act_scales={"1": 1.0}), layers
    )
    torch.testing.assert_close(model(ids), original(ids))


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_names_anything_else_is_refused_and_runs_nothing(save, tmp_path):
    file = save(note=Toucher(tmp_path / "ran"))
    with torch.serialization.safe_globals([Toucher]):
        with pytest.raises(CheckpointError, match=r"names .*pathlib\..*It was not opened"):
            load(file)
        assert Toucher in torch.serialization.get_safe_globals()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_file_that_is_cut_short(save, kept):
    file = save()
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(CheckpointError, match=r"model\.pt is truncated"):
        load(file)
