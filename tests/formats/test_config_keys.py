"""Each key of a quantization config is used, harmless, named in a warning or refused."""

import copy
import json
import warnings

import pytest

from tests.support.bitsandbytes_files import CONFIG as BITSANDBYTES
from tests.support.models import AWQ, write_model
from tests.support.references import CHECKPOINTS
from tests.support.writers import (
    awq_config,
    compressed_config,
    config_group,
    fp8_config,
    gptq_config,
)
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.cli import main
from vllm_plugin_lowbit.formats import FORMATS, CheckpointError, format_from_config

FP8 = {"num_bits": 8, "type": "float"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "extra_config": {"a.b": {"bits": 8}}}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "FP8"}}}
CONFIGS = [
    awq_config(),
    gptq_config(dynamic={"+:a": {"bits": 8}}),
    AUTO_ROUND,
    BITSANDBYTES,
    compressed_config(
        config_group() | {"input_activations": dict(FP8), "output_activations": dict(FP8)},
        kv_cache_scheme=dict(FP8),
        sparsity_config={"format": "dense"},
    ),
    fp8_config(extra_config={"a.b": {"bits": 16}}),
    {"bits": 4, "group_size": 64, "a.b": {"bits": 8}, "a.c": False},
    {"quantization": MIXED | {"config_groups": {"all": {"weights": dict(FP8)}}}},
    {"quant_method": "mxfp4"},
    {"quant_method": "gguf"},
]
BY_NAME = {"dynamic", "extra_config", "config_groups", "quantized_layers"}


def objects_in(config, key=None):
    if isinstance(config, dict):
        yield from [] if key in BY_NAME else [config]
        for inner, value in config.items():
            yield from objects_in(value, inner)


def test_an_unknown_key_is_named_at_any_depth_of_any_format():
    assert {format_from_config(each).quant_method for each in CONFIGS} == FORMATS.keys()
    for config in copy.deepcopy(CONFIGS):
        assert format_from_config(config).note is None
        for part in list(objects_in(config)):
            part["twist"] = 3
            (key,) = format_from_config(config).unknown_keys()
            assert key.endswith("twist")
            del part["twist"]


def test_the_second_of_two_spellings_is_named_if_it_disagrees():
    assert format_from_config(awq_config(q_group_size=32)).note is None
    assert "'q_group_size'" in format_from_config(awq_config(q_group_size=64)).note


def test_what_the_quantizers_wrote_needs_no_warning():
    for file in CHECKPOINTS.glob("*/config.json"):
        if config := json.loads(file.read_text()).get("quantization_config"):
            assert format_from_config(config).note is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gptq_config(rotation="hadamard"), "rotation .* is 'hadamard'"),
        (gptq_config(dynamic={"a": {"adapter": {"rank": 8}}}), r"dynamic\.a\..*adapter"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type of the model is 'mx_fp'"),
        (AUTO_ROUND | {"extra_config": {"a": {"data_type": "fp"}}}, "data_type of a is 'fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format is 'auto_round:mlx'"),
        (fp8_config(extra_config={"a": {"rotation_config": {"size": 32}}}), r"a\.rotation_config"),
        (fp8_config(expert_dtype="fp4"), "expert_dtype .* is 'fp4'"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        (MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A16_AWQ"}}}, "is 'W4A16_AWQ'"),
        ({"bits": 4, "group_size": 64, "mode": "ternary"}, "mode .* is 'ternary'"),
        (compressed_config(config_group(), format="dense"), "save_compressed=True"),
    ],
)
def test_a_key_that_changes_the_result_is_refused(config, message):
    with pytest.raises(CheckpointError, match=message):
        format_from_config(config)


def test_loading_and_inspecting_warn_once(tmp_path, capsys):
    write_model(tmp_path, format_=(awq_config(twist=3), AWQ[1]))
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        hf.load_model(tmp_path)
        capsys.readouterr()
        main(["inspect", "--json", str(tmp_path)])
    assert sum("does not read 'twist'" in str(each.message) for each in given) == 1
    assert "does not read 'twist'" in json.loads(capsys.readouterr().out)["note"]
