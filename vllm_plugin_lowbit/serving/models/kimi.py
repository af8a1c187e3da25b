"""Kimi K2's reasoning after the first turn of a chat. Importing this replaces vLLM's parser."""

from collections.abc import Sequence

from vllm.parser.engine.adapters import ParserEngineReasoningAdapter
from vllm.parser.kimi_k2 import KimiK2Parser
from vllm.reasoning import ReasoningParserManager

TURN = "<|im_middle|>"


class LastTurnParser(KimiK2Parser):
    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """vLLM's would find the end of an earlier turn's reasoning, and take it for this one's."""
        turn = self.vocab.get(TURN)
        starts = (place for place in reversed(range(len(input_ids))) if input_ids[place] == turn)
        return super().is_reasoning_end(input_ids[next(starts, 0) :])


class ReasoningParser(ParserEngineReasoningAdapter):
    _parser_engine_cls = LastTurnParser


ReasoningParserManager.register_module("kimi_k2", module=ReasoningParser)
