"""`adapt=true` as release 0.1 did it, for the runs and models that it stored."""

from torch import Tensor
from torch.nn.functional import one_hot

from fedcausal_app.models.adaptation import smooth

_NEIGHBOURS = 10
_STEPS = 10
_VARYING_SHARES = (0.3, 0.5)  # over which the correction goes from none to whole


def adapt_as_first_release(features: Tensor, log_probabilities: Tensor) -> tuple[Tensor, float]:
    """Smooth log-probabilities over similar images, and remove the site's bias toward classes."""
    scores = log_probabilities - log_probabilities.mean(dim=1, keepdim=True)
    count, classes = scores.shape
    if count < classes:  # too few to tell a bias from chance
        return log_probabilities, 0.0
    # With few images of a class, the nearest ones would belong to other classes.
    if neighbours := min(_NEIGHBOURS, count // (3 * classes)):
        scores = smooth(features, scores, neighbours)
    return _remove_bias(scores).log_softmax(dim=1), 1.0


def _remove_bias(scores: Tensor) -> Tensor:
    """Subtract the part of the mean score that the site's class shares do not explain.

    Subtracting all of it would force the classes to be equally common.
    """
    classes = scores.shape[1]
    corrected = scores
    for _ in range(_STEPS):
        best, labels = corrected.max(dim=1)
        lead = best.mean() * classes / (classes - 1)  # of an image's class over the others
        shares = one_hot(labels, classes).float().mean(dim=0)
        corrected = scores - scores.mean(dim=0) + lead * (shares - 1 / classes)
    # Where the mean outweighs all that varies, the images are of one class, and it is no bias.
    varying = scores.var(dim=0).sum()
    share = varying / (varying + scores.mean(dim=0).square().sum()).clamp(min=1e-12)
    low, high = _VARYING_SHARES
    return scores.lerp(corrected, ((share - low) / (high - low)).clamp(0, 1))
