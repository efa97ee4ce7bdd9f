"""A transformers model as a policy: loading and saving it, and computing log-probabilities of rollouts.

Start with `model.py`, which has `Policy`, and `scorers.py`, which has the forward pass.
"""
