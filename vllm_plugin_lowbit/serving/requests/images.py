"""A request's images: their limits, which are checked before any is decoded, and their depth."""

import os
import warnings
from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.image import open_image
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes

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
        check_pixels([size])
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


def check_pixels(sizes: list[Size]) -> None:
    pixels = [width * height for width, height in sizes]
    if 0 < most_pixels() < max(pixels):
        raise _too_large()
    if 0 < (most := envs.VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES // DECODED_BYTES) < sum(pixels):
        raise refusal(
            f"The images have {sum(pixels):,} pixels together, but the limit is {most:,}. Send "
            "fewer or smaller ones, or raise the server's VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES."
        )


def _too_large() -> VLLMValidationError:
    return refusal(
        f"An image has more than {most_pixels():,} pixels. Send a smaller one, or raise the "
        f"server's {PIXEL_LIMIT}."
    )


def refusal(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="image")
