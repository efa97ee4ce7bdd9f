"""The sampler that decodes through the trainer's own model."""
