"""A GGUF's tower for images, which llama.cpp keeps in a second file, the `mmproj`."""
