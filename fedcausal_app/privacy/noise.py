"""Clip and noise what a source sends. The noise comes from the system's entropy, not a seed."""

import math
import os

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedcausal_app.common.arrays import Arrays, join, length
from fedcausal_app.privacy.policy import NOISED, PrivacyPolicy
from fedcausal_app.protocol.replies import Reply, TrainReply
from fedcausal_app.protocol.requests import SiteRequest
from fedcausal_app.settings.schema import Privacy


def gaussian(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Standard normal values, by the inverse CDF of 52 random bits each."""
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return np.asarray(ndtri((bits + 0.5) / 2**52)).reshape(shape)


def noised(arrays: Arrays, deviation: float) -> Arrays:
    """The arrays with Gaussian noise of this standard deviation on every value."""
    return {name: array + deviation * gaussian(array.shape) for name, array in arrays.items()}


def sensitivity(dp: Privacy) -> float:
    """How far one protected unit can move a release."""
    return dp.clip if dp.unit == "site" else 1.0


def _clipped(arrays: Arrays, limit: float) -> Arrays:
    """Clip to an L2 norm. A diverged update becomes zero, since a refusal would leak."""
    norm = length(arrays.values())
    if not math.isfinite(norm):
        return {name: np.zeros(array.shape) for name, array in arrays.items()}
    return {name: array * (limit / max(norm, limit)) for name, array in arrays.items()}


def add_noise(policy: PrivacyPolicy, request: SiteRequest, reply: Reply, model: nn.Module) -> Reply:
    """The reply with noise on its change from the request. Only weights that train are kept."""
    dp = policy.dp
    assert dp
    if isinstance(reply, TrainReply):
        # With a unit of one image, a site sends gradients as extras, and no weights at all.
        learnt = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        kept = {n: a for n, a in reply.weights.items() if n in learnt and dp.unit == "site"}
        reply = reply.replace(weights=kept)
    released = join({field: getattr(reply, field) for field in policy.fields(type(reply), NOISED)})
    # A shared prompt goes up among the extras, under the name with which it came down.
    base = join({"weights": request.weights, "extras": request.broadcast})

    change = {name: released[name].astype(np.float64) - base.get(name, 0) for name in released}
    if dp.unit == "site":
        change = _clipped(change, dp.clip)
    change = noised(change, request.noise * sensitivity(dp))
    for name, array in released.items():
        dtype = np.result_type(array, np.float32)
        released[name] = np.asarray(base.get(name, 0) + change[name], dtype)
    return reply.with_arrays(released)
