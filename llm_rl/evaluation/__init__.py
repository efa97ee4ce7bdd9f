"""Scores models on held-out prompts, during training and with `llm-rl eval`, and exports them."""
