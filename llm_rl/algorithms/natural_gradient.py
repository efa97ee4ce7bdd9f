"""The natural-gradient step of TRPO, on flat vectors."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

ITERATIONS = 10
TOLERANCE = 0.05  # the solver stops when the residual is this share of the gradient
# The damping is this share of the curvature along the gradient. With much less, the step is spent on the batch's rarest
# tokens, whose ratios can grow a hundredfold at almost no cost in KL.
DAMPING = 0.1


def natural_step(gradient: Tensor, fisher_times: Callable[[Tensor], Tensor], max_kl: float) -> Tensor:
    """Returns the step along (F + damping)⁻¹ gradient at which the quadratic model of the KL reaches `max_kl`.

    `fisher_times` multiplies a vector by the Fisher matrix F. The system is solved by conjugate gradients.
    """
    solution = torch.zeros_like(gradient)
    fisher_solution = torch.zeros_like(gradient)  # F times the solution, kept up to date to save a last product
    residual = gradient.clone()
    direction = gradient.clone()
    error = first_error = _dot(residual, residual)
    damping = 0.0
    for _ in range(ITERATIONS):
        if not error > TOLERANCE**2 * first_error:
            break
        product = fisher_times(direction)
        damping = damping or DAMPING * _dot(direction, product) / error  # the first direction is the gradient
        if not damping > 0:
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
    return (left * right).sum().item()  # `torch.dot` has a larger rounding error
