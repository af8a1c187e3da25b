"""A model's chat template, rendered by the server's own code."""

import contextlib
from functools import cached_property
from typing import Any

from vllm.config import ModelConfig
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_plugin_lowbit.chat.template import TOOLS, Template
from vllm_plugin_lowbit.serving.ownership import notes_on


class ServedTemplate(Template):
    def __init__(
        self, model: ModelConfig, given: str | None, content_format: Any, defaults: dict[str, Any]
    ) -> None:
        self.model, self._given, self._content_format = model, given, content_format
        self._has_own_code = model.tokenizer_mode not in ("auto", "hf", "slow")
        ends = model.try_get_generation_config().get("eos_token_id")
        super().__init__(cached_tokenizer_from_config(model), ends, defaults)
        notes_on(model).text_fields = self.text_fields

    @cached_property
    def source(self) -> str:
        with contextlib.suppress(Exception):
            found = hf.resolve_chat_template(
                self.tokenizer, self._given, TOOLS, model_config=self.model
            )
            return found or ""
        return ""

    def apply(self, chat: Any, settings: dict[str, Any]) -> Any:
        notes_on(self.model).text_fields = self.text_fields
        if self._has_own_code:
            conversation, *_ = parse_chat_messages(chat, self.model, content_format="string")
            return self.tokenizer.apply_chat_template(conversation, **settings)
        content_format = hf.resolve_chat_template_content_format(
            self._given,
            settings.get("tools"),
            self._content_format,
            self.tokenizer,
            model_config=self.model,
        )
        conversation, *_ = parse_chat_messages(chat, self.model, content_format=content_format)
        return hf.safe_apply_chat_template(
            self.model, self.tokenizer, conversation, chat_template=self._given, **settings
        )
