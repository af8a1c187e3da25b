"""A group of GGUF keys as a typed object that knows which of them have been read."""

from typing import Any, Self

from pydantic import AliasChoices, BaseModel, PrivateAttr, ValidationError

from vllm_plugin_lowbit.checkpoint.gguf.container import Container


class Keys(BaseModel):
    """A field's alias is its key, less the prefix that the group shares."""

    _fields_read: set[str] = PrivateAttr(default_factory=set)

    @classmethod
    def parse(cls, file: Container, prefix: str) -> Self:
        try:
            return cls.model_validate(file.under(prefix))
        except ValidationError as error:
            first = error.errors()[0]
            key = f"{prefix}{first['loc'][0]}"
            if first["type"] == "missing":
                raise file.error(f"has no {key}") from None
            raise file.error(f"has {key} = {first['input']!r:.100}: {first['msg']}") from None

    @classmethod
    def keys_of(cls, *fields: str) -> set[str]:
        """Every spelling of these fields' keys."""
        aliases = [cls.model_fields[field].validation_alias or field for field in fields]
        return {
            str(key)
            for alias in aliases
            for key in (alias.choices if isinstance(alias, AliasChoices) else [alias])
        }

    def keys_read(self) -> set[str]:
        """Parsing a key does not count: only one whose value was asked for can have an effect."""
        return self.keys_of(*self._fields_read)

    def __getattribute__(self, name: str) -> Any:
        if name in type(self).__pydantic_fields__:
            self._fields_read.add(name)
        return super().__getattribute__(name)
