"""Collecting each step's scored groups from a sampler."""
