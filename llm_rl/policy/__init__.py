"""A transformers model as a policy: loading it, packing rollouts, and per-token log-probabilities."""
