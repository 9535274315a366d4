"""Under differential privacy, the arrays that a source sends are bounded and noised here."""

import numpy as np
from torch import nn

from fedcausal_app.common.arrays import join
from fedcausal_app.privacy.noise import bounded, noised, sensitivity
from fedcausal_app.privacy.policy import NOISED, PrivacyPolicy
from fedcausal_app.protocol.replies import Reply, TrainReply
from fedcausal_app.protocol.requests import SiteRequest


def add_noise(policy: PrivacyPolicy, request: SiteRequest, reply: Reply, model: nn.Module) -> Reply:
    """The reply with noise on its change from the request. Only weights that train are kept."""
    dp = policy.dp
    assert dp
    if isinstance(reply, TrainReply):
        # With a unit of one image, a site sends gradients as extras, and no weights at all.
        learnt = {name for name, one in model.named_parameters() if one.requires_grad}
        kept = {n: a for n, a in reply.weights.items() if n in learnt and dp.unit == "site"}
        reply = reply.replace(weights=kept)
    released = join({field: getattr(reply, field) for field in policy.fields(type(reply), NOISED)})
    # A shared prompt goes up among the extras, under the name with which it came down.
    base = join({"weights": request.weights, "extras": request.broadcast})

    change = {name: one.astype(np.float64) - base.get(name, 0) for name, one in released.items()}
    if dp.unit == "site":
        change = bounded(change, dp.clip)
    change = noised(change, request.noise * sensitivity(dp))
    for name, array in released.items():
        dtype = np.result_type(array, np.float32)
        released[name] = np.asarray(base.get(name, 0) + change[name], dtype)
    return reply.with_arrays(released)
