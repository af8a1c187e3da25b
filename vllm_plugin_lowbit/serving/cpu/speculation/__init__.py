"""Speculation: guess a request's next tokens, and check them all in one step.

A guessed token is a draft. It is kept only if the sampler picks it too, so no answer changes.
The scheduler gets drafts from `Speculator`, and the runner checks them through `verification`.
"""

MOST_DRAFTS = 15  # For one request in one step.
LIMIT_KEY = "lowbit_most_drafts"  # A lower limit, in vLLM's `additional_config`.
MOST_ASKED = 4  # With more requests than this, a step is too full for a model's guesses to pay.
MOST_DEPTH = 8  # Draft layers guess no further ahead.
