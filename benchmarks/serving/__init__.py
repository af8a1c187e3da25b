"""The whole engine beside llama.cpp and its relatives. See docs/performance.md."""
