"""Find a learning rate at which training a backbone does not destroy a closed-form start.

The closed form weighs most the features that vary least. Where classes differ only faintly, one
round at an ordinary rate moves every image's features further than the classes lie apart.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedcausal_app.common.arrays import total
from fedcausal_app.datasets.types import UNKNOWN
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes

QUESTION = "trial round"
_SHARES = tuple(4.0**-power for power in range(7))  # of the run's rate
# Shares of the start's accuracy. A backbone that learns from scratch gains from a rough first
# round, so the rate is lowered only after a collapse, and then until the start is safe.
_COLLAPSED, _SAFE = 0.25, 0.95
_GOOD_START = 0.9  # the accuracy below which an untrained backbone has more to gain than to lose
_SOFTER = 1 / 8


def answer(method: FedAvg, local: LocalRound) -> dict[str, Tensor]:
    """The site's validation accuracy before and after a round of training, which is not kept."""
    before = _accuracy(local)
    if local.broadcast["rate"] < 1:
        # A head that is sure of every image in a batch gives no gradient, and so passes at any
        # rate. A softer one gives the same answers, and steps as long as a hard batch would.
        for parameter in local.model.head.parameters():
            parameter.data *= _SOFTER
    local.train(method)
    after = _accuracy(local)
    is_worth_keeping = method.settings.is_pretrained or before > _GOOD_START
    has_collapsed = (after < _COLLAPSED * before) & is_worth_keeping
    return {"before": before, "after": after, "collapsed": has_collapsed.float()}


def find_rate_share(state: ServerState, server: ServerRound) -> float:
    """The factor for the learning rate, at most 1. Each trial costs the sites one round."""
    shapes: Shapes = {"before": (), "after": (), "collapsed": ()}
    for share in _SHARES:
        trial = replace(state, broadcast=state.broadcast | {"rate": np.asarray(share, np.float32)})
        answers = server.ask(server.examples, QUESTION, trial, shapes)
        sums = total(answers.values())
        has_collapsed = 2 * np.rint(sums["collapsed"]) >= len(answers)
        if not has_collapsed and (share == 1 or sums["after"] >= _SAFE * sums["before"]):
            return share if share == 1 else share / 4  # one that just passed can fail next time
    return 1  # no rate saves the start, so the rate is not the cause


@torch.no_grad()
def _accuracy(local: LocalRound) -> Tensor:
    features, labels = local.features("validation")
    task, logits = local.model.task, local.model.eval().classify(features)
    is_right = task.decide(task.log_probabilities(logits)) == labels
    return is_right[labels != UNKNOWN].float().mean()
