"""Speculation: guess a request's next tokens, and check them all in one step.

A guessed token is a draft. It is kept only if the sampler picks it too, so no answer changes.
The scheduler gets drafts from `Speculator`, and the runner checks them through `verification`.
"""

MOST_DRAFTS = 15  # For one request in one step.
LIMIT_KEY = "lowbit_most_drafts"  # A lower limit, in vLLM's `additional_config`.
