"""Producing the batch of scored groups that each training step learns from."""
