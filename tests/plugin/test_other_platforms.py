"""Installed but not asked for, the plugin changes nothing."""

import types

import pytest

from tests.support.engine import in_fork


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


def loaders_after_the_wrapper():
    from vllm.config import DeviceConfig, LoadConfig
    from vllm.engine.arg_utils import EngineArgs

    from vllm_plugin_lowbit.serving import registration
    from vllm_plugin_lowbit.serving.config import LowbitConfig

    def stock(arguments):
        rest = {"device_config": DeviceConfig(), "additional_config": {}, "model_config": None}
        rest["scheduler_config"] = types.SimpleNamespace(scheduler_cls=None)
        return types.SimpleNamespace(
            quant_config=arguments.result, load_config=LoadConfig(), **rest
        )

    EngineArgs.create_engine_config = stock
    registration.check_room = registration.redirect_single_file = lambda *_: None
    registration.check_files = registration.check_model = lambda *_: None
    registration.register_with_vllm.__wrapped__()
    configs = [
        EngineArgs.create_engine_config(
            types.SimpleNamespace(
                model="a/b", quantization=None, additional_config={}, result=quant
            )
        )
        for quant in (None, object(), LowbitConfig())
    ]
    return [config.load_config.load_format for config in configs]


def test_the_wrapper_touches_only_lowbit_configs():
    assert in_fork(loaders_after_the_wrapper) == ["auto", "auto", "lowbit"]
