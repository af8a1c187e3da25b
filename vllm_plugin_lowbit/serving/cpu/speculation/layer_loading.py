"""Gives a worker its draft layers. The model can do without, so those that fail are left out."""

from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.planning.trial import Runner
from vllm_plugin_lowbit.serving.cpu.speculation.layer_files import leave_out, read_layers
from vllm_plugin_lowbit.serving.cpu.speculation.layer_networks import PREFIX, load_network
from vllm_plugin_lowbit.serving.cpu.speculation.layer_runner import LayerRunner
from vllm_plugin_lowbit.step_plan import PLAN_FAILURES


def load_layers(runner: Runner) -> LayerRunner | None:
    config = runner.vllm_config
    if not (layers := lowbit_config(config).draft_layers):
        return None
    try:
        return LayerRunner(runner, load_network(read_layers(layers, config), config, runner.model))
    except Exception as error:  # Each family's code fails in its own way.
        context = config.compilation_config.static_forward_context
        for name in [name for name in context if name.startswith(PREFIX)]:
            del context[name]
        leave_out(layers, error, config)
        return None


def planned_layers(layers: LayerRunner | None, config: VllmConfig) -> LayerRunner | None:
    if layers:
        try:
            layers.make_plan()
        except PLAN_FAILURES as error:
            leave_out(lowbit_config(config).draft_layers, f"It has no step plan: {error}.", config)
            return None
    return layers
