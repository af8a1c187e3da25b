"""Refuses images that are too many or too large, before any of them is decoded or expanded.

vLLM allows 999, decodes each as it comes, and learns that they overflow the context only once it
has made tensors of them all. The platform's hook on requests runs later still. This can go when
vLLM counts a request's pixels and tokens from the images' headers.
"""

from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.renderers import BaseRenderer

from vllm_plugin_lowbit.serving.ownership import runs_ours
from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.requests import images
from vllm_plugin_lowbit.serving.requests.images import MOST_IMAGES, LateImage, Size


@patch(BaseProcessingInfo, where=lambda self: runs_ours(self.ctx))
def validate_num_items(
    stock: Callable, self: BaseProcessingInfo, modality: str, num_items: int
) -> None:
    stock(self, modality, num_items)
    given = self.ctx.get_mm_config().limit_per_prompt.get(modality)
    if modality == "image" and num_items > MOST_IMAGES and (given is None or given.count is None):
        raise images.refusal(
            f"A request may have at most {MOST_IMAGES} images. Send fewer, or raise the server's "
            "--limit-mm-per-prompt."
        )


@patch(BaseRenderer, where=runs_ours)
def _process_multimodal(
    stock: Callable,
    self: BaseRenderer,
    prompt: list[int],
    mm_data: Mapping[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = mm_data.get("image")
    listed = given if isinstance(given, list) else [given]
    sizes = [image.stored_size for image in listed if isinstance(image, LateImage)]
    sizes += [image.size for image in listed if isinstance(image, Image.Image)]
    if sizes:
        images.check_pixels(sizes)
        _check_tokens(self.get_mm_processor().info, sizes, kwargs["mm_processor_kwargs"] or {})
        ready = [x.decoded if isinstance(x, LateImage) else images.in_8_bits(x) for x in listed]
        mm_data = {**mm_data, "image": ready}
    return stock(self, prompt, mm_data, *args, **kwargs)


def _check_tokens(info: BaseProcessingInfo, sizes: list[Size], settings: Mapping[str, Any]) -> None:
    """A processor may enlarge an image: SmolVLM's makes 17 tiles of 512 x 512 out of any square."""
    info.validate_num_items("image", len(sizes))
    try:
        processor: Any = info.get_hf_processor(**settings)
        counted = processor._get_num_multimodal_tokens(
            [(height, width) for width, height in sizes], **info.ctx.get_merged_mm_kwargs(settings)
        )
        tokens = sum(counted.num_image_tokens)
    except Exception:  # Not every processor can count, and a faulty image is vLLM's to name.
        return
    if tokens > (context := info.ctx.model_config.max_model_len):
        raise images.refusal(
            f"The images would take {tokens:,} tokens, but the model's context has {context:,}. "
            "Send fewer or smaller ones."
        )
