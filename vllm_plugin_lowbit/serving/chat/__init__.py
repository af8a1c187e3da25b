"""Tool calls and reasoning: what a chat template says of them, and the parsers that read them."""
