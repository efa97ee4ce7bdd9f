"""KL divergences estimated from sampled tokens.

All arguments are log-probabilities of shape [tokens], and the tokens were drawn from `old`.
"""

import math

from torch import Tensor

_MAX_LOG_WEIGHT = math.log(10.0)


def kl_penalty(policy: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """Returns [tokens] whose expected gradient is that of KL(policy || reference). The value itself means nothing."""
    weight = (policy - old).clamp(max=_MAX_LOG_WEIGHT).exp()
    return (weight * (policy - reference)).detach() * policy


def kl_estimate(policy: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """Returns [tokens], never negative, whose mean is KL(policy || reference). It has no gradient: use it for logs."""
    policy, old, reference = (values.detach().double() for values in (policy, old, reference))
    log_q = (reference - policy).clamp(max=300)
    return (policy - old).clamp(max=300).exp() * (log_q.expm1() - log_q)
