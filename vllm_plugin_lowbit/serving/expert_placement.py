"""What the option `"experts": "cpu"` means for the rest of an engine's settings."""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger

from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.ownership import is_our_platform, our_options

logger = init_logger("vllm.lowbit")


def run_eagerly_for_host_experts(arguments: EngineArgs) -> None:
    """A CUDA graph would replay without the host's part, and so answer wrongly."""
    if (
        Options().updated(our_options(arguments.additional_config)).experts == "cpu"
        and not is_our_platform()
    ):
        arguments.enforce_eager = True


def check_offloading(config: VllmConfig, options: Options) -> None:
    if is_our_platform():
        return
    if options.experts == "cpu" and not config.model_config.is_moe:
        raise ValueError("lowbit's option 'experts' is 'cpu', but this model has no experts.")
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        logger.warning(
            "--cpu-offload-gb and --offload-group-size do not move lowbit's matrices. To keep a "
            "model's experts in the host's memory, pass --additional-config "
            """'{"lowbit": {"experts": "cpu"}}'."""
        )
