"""Advantages, losses and the KL penalty, as pure functions. docs/algorithms.md gives the formulas.

To add a loss, declare its settings in `config/schema.py`, as a member of `LossConfig`. Then:

- If it is a function of the probability ratio and the advantage, add a case to `surrogates.surrogate`.
- Otherwise, write it in `loss.py` as a function of `LossInputs`, and call it from `token_objective`.
- If it needs a tensor that `LossInputs` lacks, add the field, and fill it in `learner/scoring_passes.py`.
"""
