"""From a checkpoint's tensors to each layer's packed matrices."""
