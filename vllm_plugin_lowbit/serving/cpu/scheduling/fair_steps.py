"""How much of each prompt a step reads, so that no stream stalls and no short prompt waits long."""

import math

PAUSE = 5  # A step that reads prompts may take as long as so many steps that only decode.
LONE_SECONDS = 1  # While nothing decodes, a step may take this long.
FEWEST, UNTIMED = 8, 16  # Tokens of prompts in a step, and in one before any has been timed.


class FairSteps:
    """Prompts are read in the order of their arrival, but a much shorter one is read meanwhile.

    Time is counted in tokens at the start of a text. Later ones cost more, for their attention.
    """

    def __init__(self, hidden_size: int, full_speed_tokens: int) -> None:
        """`full_speed_tokens` is the smallest step that costs a prompt no speed."""
        self._doubling_depth = 2 * hidden_size  # There attention costs about as much as the rest.
        self._full_speed_tokens = full_speed_tokens
        self._token_seconds: float | None = None
        self.begin(0, None)

    def begin(self, decoding: int, decode_seconds: float | None, is_awaited: bool = False) -> None:
        """`decode_seconds` is what a step of those requests alone takes, if that is known.

        `is_awaited` says that a much shorter prompt than the first is there too.
        """
        self._least = FEWEST if decoding or is_awaited else self._full_speed_tokens
        self._left: float = UNTIMED
        if self._token_seconds and not decoding:
            self._left = LONE_SECONDS / self._token_seconds
        elif self._token_seconds and decode_seconds:
            self._left = PAUSE * decode_seconds / self._token_seconds - decoding
        self._meanwhile: float | None = None
        self._shortest = math.inf  # Of the prompts that the step begins and does not end.

    def share(self, done: int, remaining: int) -> int:
        """Of a prompt's remaining tokens. Ask for each prompt in turn."""
        cost = self.cost(done, 1)
        if self._meanwhile is None:
            self._left = self._meanwhile = max(self._left, self._least * cost)
        tokens = min(remaining, round(self._left / cost))
        self._left = max(0.0, self._left - tokens * cost)
        # Requests for the same text are equally long. They wait, and then find it in the cache.
        if tokens < remaining and 2 * remaining < self._shortest < math.inf:
            self._meanwhile /= 2
            tokens = min(remaining, tokens + math.ceil(self._meanwhile / cost))
        if 0 < tokens < remaining:
            self._shortest = min(self._shortest, remaining)
        return tokens

    def cost(self, done: int, tokens: int) -> float:
        return tokens * (1 + (done + tokens / 2) / self._doubling_depth)

    def observe(self, cost: float, seconds: float) -> None:
        """Of a whole step that read prompts. A tiny one mostly waits for memory."""
        if cost >= FEWEST:
            self._token_seconds = seconds / cost
