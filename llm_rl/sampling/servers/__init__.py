"""Separate vLLM servers: starting and guarding one, and sampling from several."""
