"""The `llm-rl` command, with one module for each of its commands."""
