"""TRPO's step, on flat vectors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

ITERATIONS, TOLERANCE = 10, 0.05
# As a share of the curvature along the gradient. With little, the step goes to the batch's rarest tokens, whose ratios
# can grow a hundredfold at almost no cost in KL.
DAMPING = 0.1


def natural_step(gradient: Tensor, fisher_times: Callable[[Tensor], Tensor], max_kl: float) -> Tensor:
    """Along (F + damping)⁻¹ gradient, as far as the quadratic model of the KL allows. By conjugate gradients."""
    solution, fisher_solution = torch.zeros_like(gradient), torch.zeros_like(gradient)
    residual, direction = gradient.clone(), gradient.clone()
    error = first_error = _dot(residual, residual)
    damping = 0.0
    for _ in range(ITERATIONS):
        if not error > TOLERANCE**2 * first_error:
            break
        product = fisher_times(direction)
        if not (damping := damping or DAMPING * _dot(direction, product) / error) > 0:
            break
        damped = product + damping * direction
        size = error / _dot(direction, damped)
        solution.add_(direction, alpha=size)
        fisher_solution.add_(product, alpha=size)
        residual.sub_(damped, alpha=size)
        previous, error = error, _dot(residual, residual)
        direction.mul_(error / previous).add_(residual)
    curvature = _dot(solution, fisher_solution)
    return solution * (math.sqrt(2 * max_kl / curvature) if curvature > 0 else 0.0)


def _dot(left: Tensor, right: Tensor) -> float:
    return (left * right).sum().item()  # `dot` sums less exactly
