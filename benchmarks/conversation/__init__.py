"""One conversation, with and without speculation, beside other servers."""
