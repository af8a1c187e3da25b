"""Short passages of prose from Python's reference manual, which every installation has."""

from pydoc_data.topics import topics

from transformers import PreTrainedTokenizerBase


def passages(tokenizer: PreTrainedTokenizerBase, count: int, length: int) -> list[list[int]]:
    """The starts of `count` paragraphs, spread over the whole manual."""
    paragraphs = {
        " ".join(paragraph.split()): None
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
        if paragraph[:1].isalpha()
    }
    encoded = [tokens[:length] for tokens in map(tokenizer.encode, paragraphs)]
    whole = [tokens for tokens in encoded if len(tokens) == length]
    return whole[:: len(whole) // count][:count]
