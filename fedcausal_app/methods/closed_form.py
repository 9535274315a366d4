"""The best linear head for all sites' features, with its settings chosen on left-out sources.

Sites send sums, from which the server solves a class-balanced ridge regression exactly. It solves
again without each source domain, and that domain says which settings would have served it best.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.compatibility import FIRST
from fedcausal_app.datasets.splits.partitions import cell_weights
from fedcausal_app.evaluation.metrics import auc
from fedcausal_app.evaluation.selection import image_weights
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.causal import standardise
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Settings

# Relative to the features' mean variance, so that they suit any encoder.
PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# For a head that comes before tuning. The second makes it brittle, so it must lead by a margin,
# which it does where classes differ only faintly.
TUNING_PENALTIES, _TUNING_MARGIN = (1.0, 0.01), 0.1
_MOST_FOR_TUNING = 512  # images of a site, for such a head
TEXT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SCALES = tuple(2 ** (power / 2) for power in range(13))  # that turn ridge scores into logits
_MOST_FOLDS = 4
_VALUES_IN_A_MESSAGE = 2**20


@dataclass(frozen=True)
class Choice:
    """One candidate for the closed form's settings, and the score that it reached."""

    weight: float  # of counterfactuals, against the images themselves
    penalty: float
    text: float = 0.0  # share of zero-shot's logits
    scale: float = 1.0
    accuracy: float = 0.0  # or the score that `select-by` names, on the images that were left out


def for_tuning(local: LocalRound, settings: Settings) -> LocalRound:
    """The round on as many images as a start for tuning needs."""
    # A secure sum over a sample, taken from one over all images, could leave a single site's.
    return local if settings.is_private else local.sample(_MOST_FOR_TUNING)


def answer(local: LocalRound, question: str, views: Views, settings: Settings) -> dict[str, Tensor]:
    """A site's sums for the regression, or its scores of the server's candidate heads."""
    if question == "class weights":
        labels = local.features("train")[1]
        return {"weights": _weights(labels, settings) @ one_hot(labels, len(local.classes)).float()}
    if question == "images":
        return _moments(local, [[0]], settings)
    if question == "counterfactuals":
        each_view = [[number] for number in range(1, views.train + 1)]
        return _moments(local, [views.stand_ins] if views.hides_image else each_view, settings)
    by = "accuracy" if settings.compatibility == FIRST else settings.select_by
    return _score_heads(local, question, views, by)  # the name of a split


def _weights(labels: Tensor, settings: Settings) -> Tensor:
    """Each image's weight within its class."""
    if settings.balance == "cells":
        return torch.from_numpy(cell_weights(labels.cpu().numpy())).float().to(labels.device)
    return torch.ones(len(labels), device=labels.device)


def _score_heads(local: LocalRound, split: str, views: Views, by: str) -> dict[str, Tensor]:
    inputs, labels = head_inputs(local, split, views.stand_ins)
    is_known = local.broadcast["known"][labels]
    if not is_known.any():
        nothing = torch.zeros(len(local.broadcast["heads"]), len(_SCALES))
        shares = torch.zeros(len(local.classes))
        by_class = {"accuracy": nothing[:, :1] * shares, "classes": shares}
        return by_class | {"loss": nothing, "sites": torch.zeros(())}
    inputs, labels = inputs[is_known], labels[is_known]
    minority = local.minority(split)
    minority = None if minority is None else minority[is_known.cpu().numpy()]
    truth = labels.cpu().numpy()
    weights = image_weights(truth, minority, by)
    loss_weights = torch.from_numpy(weights).float().to(local.device)
    # By class, so that a site that lacks a class cannot lift the balanced score.
    counts = np.bincount(truth, minlength=len(local.classes))
    has_class = counts > 0 if by in ("balanced", "auc") else np.ones(len(counts))
    scores, losses = [], []
    for head in local.broadcast["heads"]:
        logits = inputs @ head.T
        area = auc(logits.log_softmax(dim=1).cpu().numpy(), truth) if by == "auc" else None
        is_right = logits.argmax(dim=1).cpu().numpy() == truth
        if (
            area is None
            and by in ("balanced", "auc")
            and counts[counts > 0].min() >= local.least_images
        ):
            scores.append(np.bincount(truth, is_right, len(counts)) / counts.clip(1))
        else:
            scores.append(has_class * (weights[is_right].sum() if area is None else area))
        by_scale = [cross_entropy(scale * logits, labels, reduction="none") for scale in _SCALES]
        losses.append(torch.stack(by_scale) @ loss_weights)
    found = {
        "accuracy": torch.tensor(np.array(scores)).float(),
        "classes": torch.tensor(has_class).float(),
    }
    return found | {"loss": torch.stack(losses), "sites": torch.ones(())}


def head_inputs(local: LocalRound, split: str, views: Sequence[int]) -> tuple[Tensor, Tensor]:
    """What the head sees, as a mean over `views`, with a column of ones for its bias."""
    summed = torch.zeros((), device=local.device)
    for view in views:
        features, labels = local.features(split, view)
        summed = summed + standardise(features)
    return pad(summed / len(views), (0, 1), value=1), labels


def _moments(
    local: LocalRound, groups: Sequence[Sequence[int]], settings: Settings
) -> dict[str, Tensor]:
    """The class-balanced sums ZᵀZ and ZᵀY, averaged over `groups` of views."""
    zz = zy = torch.zeros((), device=local.device)
    for views in groups:
        z, labels = head_inputs(local, "train", views)
        of_class = local.broadcast["class-counts"][labels] * len(groups)
        weighted = z.T * _weights(labels, settings) / of_class
        zz, zy = zz + weighted @ z, zy + weighted @ one_hot(labels, len(local.classes)).float()
    return {"zz": fold(zz), "zy": zy}


def solve(sums: Arrays, penalties: Iterable[float], dtype: torch.dtype) -> list[Tensor]:
    """For each penalty a head, as (class, feature), whose last column is an unpenalised bias."""
    zz, zy = unfold(sums["zz"]) / sums["zz"][-1], torch.from_numpy(sums["zy"] / sums["zz"][-1])
    mean, shares = zz[-1, :-1], zy[-1]
    covariance, cross = zz[:-1, :-1] - mean.outer(mean), zy[:-1] - mean.outer(shares)
    # The floor covers rounding in the sums, where all images are nearly alike.
    unit = covariance.diagonal().mean().clamp(min=1e-3)
    variances = covariance.diagonal().clone()
    covariance, cross = covariance.to(dtype), cross.to(dtype)
    heads = []
    for penalty in penalties:
        covariance.diagonal().copy_(variances + penalty * unit)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        solved = torch.linalg.solve(covariance, cross) if failed else cross.cholesky_solve(factor)
        weight = solved.T.double()
        heads.append(torch.cat([weight, (shares - weight @ mean)[:, None]], dim=1).float())
    return heads


def folds_of(domains: Mapping[str, str], is_secure: bool) -> list[list[str]]:
    """The groups of sites that are left out in turn, given each site's domain.

    Each is summed apart from the others, so under secure aggregation none may be a single site.
    """
    names = sorted(set(domains.values()))
    for count in range(min(len(names), _MOST_FOLDS), 1, -1):
        folds = [[s for s in domains if domains[s] in names[i::count]] for i in range(count)]
        if not is_secure or min(map(len, folds)) > 1:
            return folds
    return [list(domains)]


class ClosedForm:
    """Solves and scores the candidate heads, at the server.

    Making one asks the sites for their sums. `weights` are the candidate weights of
    counterfactuals. Unless it `leaves_out` domains, the validation splits judge in their place.
    """

    def __init__(
        self, state: ServerState, server: ServerRound, weights: Sequence[float], settings: Settings
    ) -> None:
        self._state, self._server, self._weights = state, server, weights
        self._is_secure = bool(settings.secure_aggregation)
        self._folds = folds_of(server.domains, self._is_secure)
        counts = {"class-counts": np.array(server.class_counts, np.float32)}
        classes, width = len(server.classes), state.weights["head.weight"].shape[1] + 1
        if settings.balance == "cells" or settings.is_tuned or settings.algorithm == "scout":
            answers = self._ask(list(server.domains), "class weights", {}, {"weights": (classes,)})
            counts["class-counts"] = total(answers)["weights"].astype(np.float32)
        shapes: Shapes = {"zz": (width * (width + 1) // 2,), "zy": (width, classes)}
        needed = {"images": min(weights) < 1, "counterfactuals": max(weights) > 0}
        self._sums = {
            kind: list(map(total, self._ask_folds(kind, [counts] * len(self._folds), shapes)))
            for kind in needed
            if needed[kind]
        }
        # A fold can judge only the classes that the other folds teach.
        held = np.array([sums["zy"][-1] for sums in next(iter(self._sums.values()))])
        self._known = (held > 0).sum(axis=0) - (held > 0) > 0
        self.leaves_out = bool(held[self._known].sum() >= held.sum() / 2)
        # A forecast would be too high without a class that only one source can teach.
        self.judges_all_classes = self.leaves_out and bool(self._known[held > 0].all())
        if not self.leaves_out:  # the validation splits then judge the fit to all sources
            self._folds = [list(server.domains)]
            self._known = np.ones_like(self._known[:1])
        self._split = "train" if self.leaves_out else "validation"

    def fit(self, penalties: Sequence[float], text: Tensor | None) -> tuple[Tensor, Choice]:
        """The best head, solved on all sources, and its settings.

        `text` is the zero-shot head, if it may be mixed in.
        """
        choices = [Choice(*pair) for pair in product(self._weights, penalties)]
        heads: list[list[Tensor]] = [[] for _ in self._folds]
        for left_out, weight in product(range(len(self._folds)), self._weights):
            # Single precision is enough to rank them, and much quicker.
            heads[left_out] += solve(self._mix(weight, left_out), penalties, torch.float32)
        is_for_tuning = penalties == TUNING_PENALTIES
        handicaps = [_TUNING_MARGIN * (is_for_tuning and c.penalty < 1) for c in choices]
        index, choice = self._best(choices, heads, handicaps)
        (head,) = solve(self._mix(choice.weight, None), [choice.penalty], torch.float64)
        if text is not None:
            text = text / choice.scale
            ridge = [of_fold[index] for of_fold in heads]
            choices = [replace(choice, text=share) for share in TEXT_SHARES]
            heads = [[one.lerp(text, share) for share in TEXT_SHARES] for one in ridge]
            _, choice = self._best(choices, heads)
            head = head.lerp(text, choice.text)
        return choice.scale * head, choice

    def judge(self, question: str, penalty: float, sent: Arrays, shapes: Shapes) -> Arrays:
        """Ask "`question` of SPLIT" about a `head` that left the site out, and sum the answers."""
        own = []
        for index, known in enumerate(self._known):
            (head,) = solve(self._mix(self._weights[0], index), [penalty], torch.float32)
            own.append(sent | {"head": head.numpy(), "known": known})
        return total(chain(*self._ask_folds(f"{question} of {self._split}", own, shapes)))

    def _ask_folds(
        self, question: str, sent: Sequence[Arrays], shapes: Shapes
    ) -> Iterable[Iterable[Arrays]]:
        """Each fold's answers. All are asked at once, unless each needs a secure sum of its own."""
        pairs = list(zip(self._folds, sent, strict=True))
        if self._is_secure or len(pairs) == 1:
            return (self._ask(sites, question, arrays, shapes) for sites, arrays in pairs)
        own = {site: arrays for sites, arrays in pairs for site in sites}
        answers = self._server.ask(own, question, self._state, shapes, own)
        return ((answers[site] for site in sites) for sites in self._folds)

    def _ask(
        self, sites: list[str], question: str, sent: Arrays, shapes: Shapes
    ) -> Iterable[Arrays]:
        state = replace(self._state, broadcast=self._state.broadcast | sent)
        return self._server.ask(sites, question, state, shapes).values()

    def _mix(self, weight: float, left_out: int | None) -> Arrays:
        """The sums of all folds but one, with `weight` on the counterfactuals."""
        shares = {"images": 1 - weight, "counterfactuals": weight}
        return total(
            {name: shares[kind] * array for name, array in sums.items()}
            for kind, by_fold in self._sums.items()
            for index, sums in enumerate(by_fold)
            if index != left_out or not self.leaves_out
        )

    def _best(
        self, choices: list[Choice], heads: list[list[Tensor]], handicaps: ArrayLike = 0
    ) -> tuple[int, Choice]:
        """The candidate with the highest mean score, then the lowest loss, and its index.

        Both are rounded first, so that rounding error decides nothing.
        """
        parts = []
        at_once = max(_VALUES_IN_A_MESSAGE // heads[0][0].numel(), 1)
        for start in range(0, len(choices), at_once):
            some = [torch.stack(one[start : start + at_once]).numpy() for one in heads]
            sent = [{"heads": one, "known": k} for one, k in zip(some, self._known, strict=True)]
            shapes = {
                "accuracy": (len(some[0]), len(self._server.classes)),
                "classes": (len(self._server.classes),),
                "loss": (len(some[0]), len(_SCALES)),
                "sites": (),
            }
            parts.append(total(chain(*self._ask_folds(self._split, sent, shapes))))
        sums, sites = np.concatenate([part["accuracy"] for part in parts]), parts[0]["classes"]
        accuracy = (sums[:, sites > 1e-6] / sites[sites > 1e-6]).mean(axis=1).round(6)
        loss = np.concatenate([part["loss"] / part["sites"] for part in parts]).round(7)
        index = int(np.lexsort((loss.min(axis=1), np.subtract(handicaps, accuracy)))[0])
        scale = _SCALES[loss[index].argmin()]
        return index, replace(choices[index], scale=scale, accuracy=float(accuracy[index]))
