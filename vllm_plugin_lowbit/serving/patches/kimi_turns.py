"""Keeps Kimi K2's reasoning apart from its answer after the first turn of a chat.

vLLM's parser finds the end of an earlier turn's reasoning in the prompt, and takes it for this
turn's. This can go when it knows where Kimi's turns begin, as it does for Qwen's.
"""

from collections.abc import Callable, Sequence

from vllm.parser.kimi_k2 import KimiK2Parser

from vllm_plugin_lowbit.serving.patching import patch

TURN = "<|im_middle|>"


@patch(KimiK2Parser)
def is_reasoning_end(stock: Callable, self: KimiK2Parser, input_ids: Sequence[int]) -> bool:
    turn, places = self.vocab.get(TURN), reversed(range(len(input_ids)))
    return stock(self, input_ids[next((at for at in places if input_ids[at] == turn), 0) :])
