"""mlx-vlm saves Qwen's image processor under a name of its own. Importing this adds that name."""

from transformers import AutoImageProcessor, PreTrainedConfig, Qwen2VLImageProcessor


class Qwen3VLImageProcessor(Qwen2VLImageProcessor):
    pass


class NoModel(PreTrainedConfig):
    """transformers files a processor under a config, but finds it by its name."""


AutoImageProcessor.register(NoModel, image_processor_classes={"torchvision": Qwen3VLImageProcessor})
