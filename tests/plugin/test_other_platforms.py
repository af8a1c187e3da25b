"""Installed but not asked for, the plugin changes nothing."""

import types

import pytest

from tests.support.engine import in_fork
from tests.support.models import write_model


def choice_beside(kind):
    from vllm_plugin_lowbit import choose_platform
    from vllm_plugin_lowbit.serving.cpu import detection

    if kind == "plugin":
        detection.load_plugins_by_group = lambda _: {"other": lambda: "other.Platform"}
    elif kind:
        detection.builtin_platform_plugins[kind] = lambda: "vllm.Platform"
    return choose_platform()


@pytest.mark.parametrize("kind", ["cuda", "cpu", "plugin"])
def test_another_platform_is_never_displaced(kind):
    assert in_fork(choice_beside, kind) is None


def test_a_machine_that_nothing_claims_is_taken():
    assert in_fork(choice_beside, None).endswith("LowbitCpuPlatform")


def claims_on_a_gpu():
    from vllm_plugin_lowbit.serving import config, ownership

    ownership.current_platform = types.SimpleNamespace()
    claim = config.LowbitConfig.override_quantization_method
    return [claim({"quant_method": "awq"}, flag, future=1) for flag in (None, "awq", "lowbit")]


def test_on_a_gpu_a_checkpoint_is_claimed_only_by_the_flag():
    assert in_fork(claims_on_a_gpu) == [None, None, "lowbit"]


def what_a_stock_engine_gets(folder):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    from vllm_plugin_lowbit.serving import seams

    platform = type(current_platform)
    platform.runs_only_lowbit = False
    platform.apply_config_platform_defaults = classmethod(lambda *_: None)
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    reached = {process for process, rows in seams.SEAMS.items() for row in rows if row._was_tried}
    return config.quant_config, config.load_config.load_format, [part.name for part in reached]


def test_a_stock_engine_keeps_its_loader_and_gets_no_more_patches(tmp_path):
    write_model(tmp_path)
    assert in_fork(what_a_stock_engine_gets, tmp_path) == (None, "auto", ["ANY"])
