"""What a new release of vLLM changes of all that the package relies on."""
