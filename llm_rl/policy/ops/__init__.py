"""Attention, the output layer and fused kernels, for the fast path."""
