"""Coefficients that are adjusted after each batch, to keep a measured KL near its target."""

from llm_rl.config.schema import AdaptiveKlLoss, AlgorithmConfig

# Bounds, as multiples of the starting value. While the target is out of reach, a coefficient would otherwise drift so
# far that it took long to come back.
_LOSS_COEF_RANGE = (2**-10, 2**10)
_KL_COEF_RANGE = (0.1, 1000)
_KL_GAIN = 0.25


def starting_coefficients(config: AlgorithmConfig) -> dict[str, float]:
    """Returns the recipe's value of each adaptive coefficient, under its name in the metrics."""
    loss = {"loss_coef": config.loss.coef} if isinstance(config.loss, AdaptiveKlLoss) else {}
    return loss | ({"kl_coef": config.kl.coef} if config.kl.target else {})


def with_coefficients(config: AlgorithmConfig, coefficients: dict[str, float]) -> AlgorithmConfig:
    """Returns a copy of `config` that has these values for the adaptive coefficients."""
    for name, coef in coefficients.items():
        section = name.removesuffix("_coef")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={"coef": coef})})
    return config


def adapted(config: AlgorithmConfig, coefficients: dict[str, float], measured: dict[str, float]) -> dict[str, float]:
    """Returns the coefficients for the next batch, given this batch's and its mean metrics.

    `config` must hold the starting values, since they set the bounds.
    """
    result = dict(coefficients)
    loss, kl = config.loss, config.kl
    if isinstance(loss, AdaptiveKlLoss) and "kl_moved" in measured:
        excess = measured["kl_moved"] / loss.target
        factor = 2 if excess > 1.5 else 0.5 if excess < 1 / 1.5 else 1
        result["loss_coef"] = _within(result["loss_coef"] * factor, loss.coef, _LOSS_COEF_RANGE)
    if kl.target and measured.get("kl", -1) >= 0:
        factor = _within(measured["kl"] / kl.target, 1, (0.5, 2)) ** _KL_GAIN
        result["kl_coef"] = _within(result["kl_coef"] * factor, kl.coef, _KL_COEF_RANGE)
    return result


def _within(value: float, unit: float, bounds: tuple[float, float]) -> float:
    return min(max(value, unit * bounds[0]), unit * bounds[1])
