"""The numbers in a step of Adam. Every kind of weight decay is a choice of them."""

from __future__ import annotations

import math
from typing import NamedTuple


class Coefficients(NamedTuple):
    """Each element moves by these lines, in order.

    grad = grad * unscale + weight * l2
    mean += (grad - mean) * mean_share
    square = square * beta2 + grad**2 * square_share
    weight = weight * kept - rate * mean / (sqrt(square) + eps)
    """

    unscale: float
    l2: float
    mean_share: float
    beta2: float
    square_share: float
    kept: float
    rate: float
    eps: float


class Corrections(NamedTuple):
    """What makes up for the averages' start at zero. Logarithms of minus infinity do nothing."""

    log_beta1: float
    log_beta2: float
    corrected_eps: float
    """The part of epsilon that is added after the correction, and not before."""

    def applied(self, plain: Coefficients, step: float) -> Coefficients:
        first = -math.expm1(step * self.log_beta1)
        second = math.sqrt(-math.expm1(step * self.log_beta2))
        eps = plain.eps + self.corrected_eps * second
        return plain._replace(rate=plain.rate * second / first, eps=eps)
