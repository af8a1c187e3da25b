"""What a request must satisfy before the engine sees it."""
