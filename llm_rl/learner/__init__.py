"""Updates the policy from a batch of rollouts, on plain torch or on DeepSpeed.

`update.Learner` is composed of three parts, and `methods.py` chooses the first and the last for a recipe:

1. Scoring passes (`scoring_passes.py`) compute what stays constant during the update, such as reference
   log-probabilities.
2. The loss (`algorithms/loss.py`) turns a micro-batch's `LossInputs` into a scalar.
3. A step rule (`step_rules.py`, `trpo.py`) changes the weights so as to lower that loss.
"""
