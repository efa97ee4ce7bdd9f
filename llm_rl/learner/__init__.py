"""One update from a batch of rollouts, on plain torch or on DeepSpeed."""
