"""Speculation: guess a request's next tokens, and check them all in one step.

A guessed token is a draft. It is kept only if the sampler picks it too, so no answer changes.
The scheduler gets drafts from `Speculator`, and the runner checks them through `verification`.
"""

# Drafts of all requests. By then a token costs nearly as much as it would in any other step.
MOST_IN_A_STEP = 64
MOST_DRAFTS = 15  # For one request in one step.
LIMIT_KEY = "lowbit_most_drafts"  # A lower limit, in vLLM's `additional_config`.
