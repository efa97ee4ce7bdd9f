"""Advantages, surrogates and the KL penalty, as pure functions. docs/algorithms.md gives the formulas."""
