"""Short passages of prose from Python's reference manual, which every installation has."""

from transformers import PreTrainedTokenizerBase

from vllm_plugin_lowbit.tools.windows import paragraphs


def passages(tokenizer: PreTrainedTokenizerBase, count: int, length: int) -> list[list[int]]:
    """The starts of `count` paragraphs, spread over the whole manual."""
    encoded = [tokens[:length] for tokens in map(tokenizer.encode, paragraphs())]
    whole = [tokens for tokens in encoded if len(tokens) == length]
    return whole[:: len(whole) // count][:count]
