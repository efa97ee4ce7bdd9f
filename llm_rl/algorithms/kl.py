"""KL divergences from sampled tokens. Arguments are log-probabilities, [tokens]; `old` drew the tokens."""

import math

from torch import Tensor

_MAX_LOG_WEIGHT = math.log(10.0)


def kl_penalty(policy: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """Has the gradient of KL(policy || reference) in expectation. Its value means nothing: see `kl_estimate`."""
    weight = (policy - old).clamp(max=_MAX_LOG_WEIGHT).exp()
    return (weight * (policy - reference)).detach() * policy


def kl_estimate(policy: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """Never negative, with mean KL(policy || reference). For logging: it must not be differentiated."""
    policy, old, reference = (values.detach().double() for values in (policy, old, reference))
    log_q = (reference - policy).clamp(max=300)
    return (policy - old).clamp(max=300).exp() * (log_q.expm1() - log_q)
