"""Rewrites the body of a request that was written for llama-server, before vLLM reads it."""

import json

from starlette._utils import get_route_path
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import (
    BatchChatCompletionRequest,
    ChatCompletionRequest,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError

from vllm_plugin_lowbit.serving.requests.llama_fields import translated
from vllm_plugin_lowbit.serving.server.error_response import error_response

FIELDS = {
    "/v1/chat/completions": ChatCompletionRequest.model_fields,
    "/v1/chat/completions/batch": BatchChatCompletionRequest.model_fields,
    "/v1/completions": CompletionRequest.model_fields,
    "/v1/responses": ResponsesRequest.model_fields,
    "/v1/messages": AnthropicMessagesRequest.model_fields,
}


class LlamaRequests:
    def __init__(self, app: ASGIApp, context: int) -> None:
        self.app, self._context = app, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (route := get_route_path(scope)) not in FIELDS:
            return await self.app(scope, receive, send)
        try:
            unread = [self._rewritten(await Request(scope, receive).body(), route)]
        except ClientDisconnect:
            unread = []
        except VLLMValidationError as refusal:
            return await error_response(refusal)(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self.app(scope, replay, send)

    def _rewritten(self, text: bytes, route: str) -> bytes:
        try:
            given = json.loads(text)
        except (ValueError, RecursionError):  # vLLM has its own message.
            return text
        if not isinstance(given, dict):
            return text
        body = translated(given, FIELDS[route], self._context)
        return text if body == given else json.dumps(body).encode()
