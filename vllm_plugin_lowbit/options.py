"""The options under `--additional-config '{"lowbit": {...}}'`."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

Activations = Literal["auto", "float"]
Weights = Literal["int8", "int4", "fp8", "keep"]
# No shell sees a `~` inside JSON, and the engine's processes may start in another folder.
Folder = Annotated[
    str,
    Field(pattern="^[^\\x00]+$"),
    AfterValidator(lambda path: str(Path(os.path.expanduser(path)).absolute())),  # noqa: PTH111
]
# Rounding moves some of all-MiniLM's embeddings, which are half as wide, below a cosine of 0.999.
NARROWEST_ROUNDED = 768
ADVICE = {
    "draft": "Give a model's path or name",
    "mmproj": "Give a file's path, 'auto' or 'off'",
    "request_mb": "Give a whole number above 0",
    "weight_cache": "Give a folder's path",
    "prompt_cache": "Give a folder's path",
    "prompt_cache_gb": "Give a number above 0",
}


def may_quantize(activations: Activations) -> bool:
    if activations not in ("auto", "float"):
        raise ValueError(f"activations is {activations!r}. Choose from {get_args(Activations)}.")
    return activations == "auto"


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    activations: Activations = "auto"
    weights: Weights = "int8"
    head: Literal["keep", "int8"] = "keep"
    kernels: Literal["auto", "lowbit"] = "auto"
    experts: Literal["gpu", "cpu"] = "gpu"
    speculation: Literal["auto", "off"] = "auto"
    draft: str | None = Field(default=None, min_length=1)
    mmproj: str = Field(default="auto", min_length=1)
    long_texts: Literal["refuse", "truncate"] = "refuse"
    request_mb: int = Field(default=50, gt=0, strict=True)
    weight_cache: Folder | None = None
    prompt_cache: Folder | None = None
    prompt_cache_gb: float = Field(default=10, gt=0, strict=True, allow_inf_nan=False)

    @classmethod
    def choices(cls, option: str) -> tuple[str, ...]:
        return get_args(cls.model_fields[option].annotation)

    def for_pooling(self, width: int) -> Self:
        """The defaults for a model that gives embeddings or scores."""
        return self if width >= NARROWEST_ROUNDED else self.model_copy(update={"weights": "keep"})

    def updated(self, given: object) -> Self:
        """With what a user has written in place of these values."""
        names = list(type(self).model_fields)
        if not isinstance(given, dict):
            raise ValueError(f"lowbit's options are {given!r}, not an object with keys {names}.")
        try:
            return self.model_validate(dict(self) | given)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
        if key not in names:
            raise ValueError(f"lowbit has no option {key!r}. Choose from: {', '.join(names)}.")
        advice = ADVICE.get(key) or f"Choose from: {', '.join(self.choices(key))}"
        raise ValueError(f"lowbit's option {key!r} cannot be {given[key]!r}. {advice}.")


def rounding_text(weights: Weights) -> str:
    return "kept as they are stored" if weights == "keep" else f"rounded to {weights}"
