"""GGUF files, presented as the configs and tensors that the same models have elsewhere."""
