"""The sampler that runs vLLM inside the training processes."""
