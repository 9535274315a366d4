"""What a run finds out before it trains: which interventions suit the images, and what to tune.

It is a short run of its own on the frozen encoder. A ridge head is fitted without each source
domain, and that domain then shows how much of the label survives each change to its images.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.methods import closed_form
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes
from fedcausal_app.models.views import Mix, Views
from fedcausal_app.settings.families import ASPECTS

_PROBED, _LEAST_PROBED = 128, 16  # images: over all sites, and at each
_STRENGTHS = (1.0, 0.5)
# Evidence is the correlation between the head's score for a class and that class.
_LEAST_EVIDENCE = 0.2  # below this, nothing shows what a change would destroy
# A change may cost a share of the evidence, or else as much as chance would on so few images.
_LOSS_IN_THE_MEAN, _LOSS_IN_A_CLASS = (0.2, 0.15), (0.5, 0.3)
# If turning the images moves their mean by this share of their variance, they have an upright.
_UPRIGHT = 0.25
# A step's operations in a second, on a modest machine of each kind.
_NOMINAL_SPEED = {"cpu": 5e10, "mps": 1e12, "cuda": 1e13}


@dataclass
class Findings:
    """What the left-out sources showed."""

    left_out: bool = False  # if not, the sources' validation splits stood in for them
    score: float = 0.0  # of the frozen encoder, as `select-by` names it
    families_left_out: bool = False  # the same, for the choice of families
    is_blind: bool = False  # the encoder sees too little of the label to judge any family
    strengths: dict[str, float] = field(default_factory=dict)
    views_help: bool = False
    # The encoder's seconds for an image at the slowest site. Only the measured ones vary by run.
    nominal_seconds: float = 0.0
    measured_seconds: float = 0.0


class Scout(FedAvg):
    """Asks the sites in `begin`, and leaves the result in `findings`. It makes no model."""

    name = "scout"
    trains = False
    backbone_family = "frozen"
    needs_pixels = True
    sums_suffice = True

    @property
    def _own(self) -> FedCausalOptions:
        return FedCausalOptions.parse(self.settings.options_of("fedcausal"))

    # At a site

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        if question == "cost":
            operations, seconds = local.encoder_cost()
            nominal = operations / _NOMINAL_SPEED[local.device.type]
            return {"seconds": torch.tensor([nominal, seconds])}
        local = closed_form.for_tuning(local, self.settings)
        kind, _, split = question.partition(" of ")
        if kind == "families":
            return _probe_families(local, split)
        if "strengths" in local.broadcast:
            views = Views(self._own.views, mix=_mix(local.broadcast["strengths"]))
            local = local.with_views(views)
        if kind == "views":
            each = [_scores(local, split, view) for view in range(local.views.train + 1)]
            scores = torch.stack([one[0] for one in each])
            return _evidence(local, [scores[0], scores.mean(dim=0)], labels=each[0][1])
        return closed_form.answer(local, question, local.views, self.settings)

    # At the server

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        settings = self.settings
        as_one = replace(server, domains=dict.fromkeys(server.domains, "all"))
        if not self._own.leave_out:
            server = as_one
        solver, choice = self._fit(state, server)
        found = Findings(solver.leaves_out, choice.accuracy, strengths=settings.strengths)
        if not settings.interventions:
            families = [name for name in ASPECTS if not settings.preserves(name)]
            chosen = _choose_families(solver, choice.penalty, server, families)
            found.families_left_out = solver.leaves_out and chosen is not None
            if chosen is None and solver.leaves_out:  # a site's own label may still show
                within, own_choice = self._fit(state, as_one)
                chosen = _choose_families(within, own_choice.penalty, server, families)
            found.is_blind, found.strengths = chosen is None, chosen or {}
        if found.strengths and settings.average_views is None:
            with_views = replace(state, broadcast={"strengths": _as_row(found.strengths)})
            solver = closed_form.ClosedForm(with_views, server, [0.5], settings)
            sums = solver.judge("views", choice.penalty, {}, _shapes(2, server))
            alone, averaged = _mean_evidence(sums).mean(axis=1).round(6)
            found.views_help = bool(averaged > alone)
        if settings.tune == "auto":
            costs = server.ask(server.domains, "cost", state, {"seconds": (2,)}).values()
            slowest = np.max([cost["seconds"] for cost in costs], axis=0)
            found.nominal_seconds, found.measured_seconds = map(float, slowest)
        self.findings = found
        return state

    def _fit(
        self, state: ServerState, server: ServerRound
    ) -> tuple[closed_form.ClosedForm, closed_form.Choice]:
        solver = closed_form.ClosedForm(state, server, [0.0], self.settings)
        return solver, solver.fit(closed_form.TUNING_PENALTIES, None)[1]


def probed_at_each(sites: int) -> int:
    """How many of its images each of so many sites tries the families on."""
    return max(math.ceil(_PROBED / sites), _LEAST_PROBED)


def _choose_families(
    solver: closed_form.ClosedForm, penalty: float, server: ServerRound, families: list[str]
) -> dict[str, float] | None:
    """Each family's greatest strength that the label survives. `None` if the head cannot tell."""
    most = np.asarray(probed_at_each(len(server.domains)))
    chosen = {}
    for strength in _STRENGTHS:
        if not families:
            break
        sent = {"probes": np.stack([_as_row({name: strength}) for name in families]), "most": most}
        shapes = _shapes(1 + len(families), server) | {"shift": (len(families),), "sites": ()}
        sums = solver.judge("families", penalty, sent, shapes)
        before, *after = _mean_evidence(sums)
        if before.mean() < _LEAST_EVIDENCE:
            return None
        shifts = sums["shift"] / sums["sites"]
        for name, evidence, shift in zip(families, after, shifts, strict=True):
            is_upside_down = name == "rotation" and strength == 1 and shift > _UPRIGHT
            if label_survives(before, evidence) and not is_upside_down:
                chosen[name] = strength
        families = [name for name in families if name not in {*chosen, "mirror"}]  # it has no half
    return {name: chosen[name] for name in ASPECTS if name in chosen}


def label_survives(before: NDArray[np.float64], after: NDArray[np.float64]) -> bool:
    """Whether a change leaves enough of each class's evidence, and of their mean."""
    lost = before - after
    share, chance = _LOSS_IN_THE_MEAN
    chance /= math.sqrt(max(len(before) - 1, 1))  # it averages out over the classes
    if lost.mean() > max(share * before.mean(), min(chance, before.mean() / 2)):
        return False
    share, chance = _LOSS_IN_A_CLASS
    return bool((lost <= np.maximum(share * before, chance)).all())


def _probe_families(local: LocalRound, split: str) -> dict[str, Tensor]:
    local = local.sample(int(local.broadcast["most"]))
    probes = [Views(1, mix=_mix(row, always=True)) for row in local.broadcast["probes"]]
    scores, labels, features = _scores(local, split, 0)
    changed = [_scores(local.with_views(views), split, 1) for views in probes]
    shift = torch.stack([_mean_shift(features, one[2]) for one in changed])
    sums = _evidence(local, [scores, *(one[0] for one in changed)], labels)
    return sums | {"shift": shift, "sites": torch.ones(())}


def _scores(local: LocalRound, split: str, view: int) -> tuple[Tensor, Tensor, Tensor]:
    """The head's scores, the labels, and the features."""
    inputs, labels = closed_form.head_inputs(local, split, [view])
    return inputs @ local.broadcast["head"].T, labels, inputs


def _evidence(local: LocalRound, scores: list[Tensor], labels: Tensor) -> dict[str, Tensor]:
    """For each set of scores and each class, their correlation. A site's bias has no part in it."""
    members = one_hot(labels, len(local.classes)).float()
    is_judged = local.broadcast["known"] & members.any(dim=0) & ~members.all(dim=0)
    truth = normalize(members - members.mean(dim=0), dim=0)
    found = [(normalize(one - one.mean(dim=0), dim=0) * truth).sum(dim=0) for one in scores]
    return {"evidence": torch.stack(found) * is_judged, "judges": is_judged.float()}


def _mean_shift(before: Tensor, after: Tensor) -> Tensor:
    """The squared move of the features' mean, less what chance gives, over their variance."""
    if len(before) < 2:
        return before.new_zeros(())
    moves = after - before
    shift = moves.mean(dim=0).square().sum() - moves.var(dim=0).sum() / len(moves)
    return shift / before.var(dim=0).sum().clamp(min=1e-3)


def _mean_evidence(sums: Arrays) -> NDArray[np.float64]:
    """As (set of scores, class), over the sites that could judge each class."""
    is_judged = sums["judges"] > 1e-6
    if not is_judged.any():
        return np.zeros((len(sums["evidence"]), 1))
    return np.asarray(sums["evidence"][:, is_judged] / sums["judges"][is_judged], np.float64)


def _shapes(count: int, server: ServerRound) -> Shapes:
    return {"evidence": (count, len(server.classes)), "judges": (len(server.classes),)}


def _as_row(strengths: dict[str, float]) -> NDArray[np.float64]:
    return np.array([strengths.get(name, 0.0) for name in ASPECTS])


def _mix(row: Tensor, always: bool = False) -> Mix:
    """Undo `_as_row`."""
    strengths = zip(ASPECTS, row.tolist(), strict=True)
    return Mix(tuple((name, round(one, 6)) for name, one in strengths if one), always)
