"""A request's images: their limits, which are checked before any is decoded, and their depth.

vLLM allows 999, decodes each as it comes, and learns that they overflow the context only once it
has made tensors of them all. The platform's hook on requests runs later still.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.renderers import BaseRenderer

from vllm_plugin_lowbit.serving.ownership import if_ours, runs_ours

MOST_IMAGES, MOST_PIXELS = 32, 8192 * 8192
PIXEL_LIMIT = "VLLM_MAX_IMAGE_PIXELS"
DECODED_BYTES = 4  # Of a pixel, as vLLM counts them.

Size = tuple[int, int]  # Width and height.


def most_pixels() -> int:
    """Of one image. 0 is no limit."""
    return max(envs.VLLM_MAX_IMAGE_PIXELS, 0) if PIXEL_LIMIT in os.environ else MOST_PIXELS


def limit_pillow() -> None:
    """It expands an icon, or a GIF's background, as it opens one. It refuses twice its limit."""
    Image.MAX_IMAGE_PIXELS = (most_pixels() + 1) // 2 or None
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class LateImageIO(ImageMediaIO):
    def __init__(self, built: ImageMediaIO) -> None:
        """Takes over the settings that vLLM's connector has worked out."""
        vars(self).update(vars(built))

    def load_bytes(self, data: bytes) -> Any:
        try:
            size = open_image(BytesIO(data)).size
        except Image.DecompressionBombError:
            raise _too_large() from None
        except (OSError, SyntaxError, RuntimeError) as error:  # Pillow's readers raise all three.
            raise ValueError(f"Failed to load image: {error}") from error
        _check_pixels([size])
        return LateImage(self, data, size)

    def decode(self, data: bytes) -> MediaWithBytes:
        return super().load_bytes(data)

    def _convert_image_mode(self, image: Any) -> Image.Image:
        return super()._convert_image_mode(in_8_bits(image))


class LateImage(MediaWithBytes):
    """Only its header has been read. The rest is decoded when it is first used."""

    def __init__(self, reader: LateImageIO, data: bytes, stored_size: Size) -> None:
        self._reader, self.original_bytes, self.stored_size = reader, data, stored_size

    @cached_property
    def decoded(self) -> MediaWithBytes:
        return self._reader.decode(self.original_bytes)

    @property
    def media(self) -> Any:
        return self.decoded.media

    @property
    def io_config(self) -> dict[str, Any] | None:  # type: ignore[override]
        return self.decoded.io_config


def in_8_bits(image: Any) -> Any:
    """Pillow narrows 16 bits of colour as it reads them, but would clip deep greys to white."""
    if not (isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))):
        return image
    values = np.asarray(image)
    highest = values.max()
    if image.mode == "F":
        levels = values * 255 if highest <= 1 else values / max(highest / 255, 1)
    elif image.mode == "I" and highest < 256:
        levels = values
    else:
        levels = values >> (8 if highest < 1 << 16 else 23)
    grey = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _check_pixels(sizes: list[Size]) -> None:
    pixels = [width * height for width, height in sizes]
    if 0 < most_pixels() < max(pixels):
        raise _too_large()
    if 0 < (most := envs.VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES // DECODED_BYTES) < sum(pixels):
        raise _refusal(
            f"The images have {sum(pixels):,} pixels together, but the limit is {most:,}. Send "
            "fewer or smaller ones, or raise the server's VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES."
        )


def _too_large() -> VLLMValidationError:
    return _refusal(
        f"An image has more than {most_pixels():,} pixels. Send a smaller one, or raise the "
        f"server's {PIXEL_LIMIT}."
    )


def _refusal(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="image")


def validate_num_items(
    stock: Callable, self: BaseProcessingInfo, modality: str, num_items: int
) -> None:
    stock(self, modality, num_items)
    given = self.ctx.get_mm_config().limit_per_prompt.get(modality)
    has_default_limit = modality == "image" and (given is None or given.count is None)
    if has_default_limit and num_items > MOST_IMAGES and runs_ours(self.ctx):
        raise _refusal(
            f"A request may have at most {MOST_IMAGES} images. Send fewer, or raise the server's "
            "--limit-mm-per-prompt."
        )


@if_ours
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
        _check_pixels(sizes)
        _check_tokens(self.get_mm_processor().info, sizes, kwargs["mm_processor_kwargs"] or {})
        ready = [x.decoded if isinstance(x, LateImage) else in_8_bits(x) for x in listed]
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
        raise _refusal(
            f"The images would take {tokens:,} tokens, but the model's context has {context:,}. "
            "Send fewer or smaller ones."
        )
