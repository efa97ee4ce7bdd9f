"""The run folder: its identity, logs and checkpoints. docs/runs.md describes the format."""
