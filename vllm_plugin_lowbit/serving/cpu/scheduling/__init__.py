"""Which tokens go into each step."""
