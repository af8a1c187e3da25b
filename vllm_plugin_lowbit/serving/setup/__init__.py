"""From what a user asks for to an engine's config."""
