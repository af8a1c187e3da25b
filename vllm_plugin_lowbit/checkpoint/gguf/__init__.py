"""A GGUF file as the config, the tokenizer and the tensors that transformers would have stored."""
