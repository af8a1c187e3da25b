"""The options under `--additional-config '{"lowbit": {...}}'`."""

from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Activations = Literal["auto", "float"]
Weights = Literal["int8", "int4", "fp8", "keep"]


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

    @classmethod
    def choices(cls, option: str) -> tuple[str, ...]:
        return get_args(cls.model_fields[option].annotation)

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
        advice = "Give a model's path or name"
        if key != "draft":
            advice = f"Choose from: {', '.join(self.choices(key))}"
        raise ValueError(f"lowbit's option {key!r} cannot be {given[key]!r}. {advice}.")
