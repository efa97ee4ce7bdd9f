"""Samplers: vLLM and an embedded decoder, behind one protocol."""
