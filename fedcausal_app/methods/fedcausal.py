"""fedcausal: a head in closed form, training on counterfactuals, and the closed form again.

`docs/methods.md` explains it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcausal_app.common.arrays import Arrays, join, total
from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.methods import averaging, closed_form, solved_head, trial_round
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.feduni import SiteGenerator
from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.methods.prompts import prompts_for
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models import reads_feature_files
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.generator import PerImageGenerator
from fedcausal_app.models.heads import CausalClassifier
from fedcausal_app.models.text import PromptError
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import NONE

_SCALE = 6.0  # turns ridge scores into logits
_TEXT_SHARE = 0.25  # of zero-shot's logits, in the start
_WEIGHT = 0.5  # the counterfactuals' share of the loss
_UNTRAINED_PENALTY = 0.1  # random features hold the label in directions that vary little
# In fine-tuning. A start that fits the sources closely leaves the encoder little to learn, and a
# head that moves as fast as the encoder unsettles it.
_PENALTY_BEFORE_TUNING, _HEAD_RATE, _LABEL_SMOOTHING = 10.0, 0.25, 0.1


class FedCausal(FedAvg):
    """Starts from a closed-form linear head, then trains on images and their counterfactuals."""

    name = "fedcausal"
    options: FedCausalOptions
    backbone_family = "either"
    step_cost = 2.2
    standardises_features = True
    chooses_tuning = True
    repeated_questions = ("class weights", "moments")
    sums_suffice = True
    has_per_image_form = True
    handles_any_task = True

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
        defaults = super().default_settings(settings)
        has_start = settings.options.get("dp.unit") != "site"
        has_only_head = settings.frozen and not settings.has_cases
        if has_only_head and has_start:  # a closer fit to the sources costs accuracy elsewhere
            defaults["lr"] = 1e-4
        if settings.predict_views:  # it then never predicts from the image itself
            defaults[f"{cls.name}.consistency"] = 0
        if settings.select_by in ("balanced", "auc"):
            defaults["balance"] = "cells"
        if _learns_features(settings):  # each scored round has its head solved, which takes a pass
            defaults["validate-every"] = defaults.get("rounds", settings.rounds) or 1
        has_noise = "dp.epsilon" in settings.options  # which grows with the number of features
        if settings.is_pretrained and settings.trained_part != "all" and not has_noise:
            defaults["depths"] = True
        return defaults

    @property
    def options_allow_per_image(self) -> bool:
        return not (self.options.compressor or self.options.causal)

    @property
    def starts_ready(self) -> bool:
        return self.options.closed_form

    @property
    def start_margin(self) -> float:
        # Tuning pays at a new site, which validation at the sources cannot show.
        return 0.1 if _learns_features(self.settings) else 0.0

    @property
    def wants_text(self) -> bool:
        is_plain = self.task.name == "single-label"
        return self.options.text and self.options.closed_form and is_plain

    def check_settings(self) -> None:
        if self.settings.predict_views and not self.has_counterfactuals:
            raise InputError(
                "'predict-views' needs counterfactuals, which 'fedcausal.weight', 'interventions' "
                "or 'preserve' rules out. Unset one of them."
            )

    @property
    def has_counterfactuals(self) -> bool:
        """Whether families of interventions, or else FedUni's generator, may change the images."""
        settings = self.settings
        may_recolour = settings.may_recolour and settings.interventions != (NONE,)
        can_change = bool(settings.strengths or may_recolour) and not settings.has_cases
        return self.options.weight != 0 and can_change

    @property
    def wants_interventions(self) -> bool:
        settings = self.settings
        if settings.predict_views or not (settings.frozen or settings.is_pretrained):
            return super().wants_interventions
        return self.options.weight != 0

    def prepare_for_privacy(self) -> None:
        if self.settings.dp and self.settings.dp.unit == "site":
            if not self.settings.rounds:
                raise InputError("A whole site's noise would drown the closed form. Set 'rounds'.")
            changes = {"closed_form": False, "weight": self._weight}
            self.options = self.options.model_copy(update=changes)

    @property
    def asks_sites(self) -> bool:
        return self.options.closed_form or self._may_veto_recolouring

    @property
    def views(self) -> Views:
        views = super().views
        predict = self.settings.predict_views or views.predict
        read = 0 if self.settings.fine_tunes and not self.settings.predict_views else predict
        train = max(self.options.views, read) if self.has_counterfactuals else 0
        return replace(views, train=train, predict=predict, texture=self.options.texture)

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return CausalClassifier(
            backbone,
            len(classes),
            self.options.hidden,
            self.options.compressor,
            self.options.causal,
        )

    @property
    def _weight(self) -> float:
        """The counterfactuals' share of the loss, unless they are vetoed."""
        if not self.has_counterfactuals:
            return 0.0
        if self.options.weight is not None:
            return self.options.weight
        # A head that predicts from views alone is fitted to them alone. A backbone is unstable so.
        return 1.0 if self.settings.predict_views and self.settings.frozen else _WEIGHT

    @property
    def _penalty(self) -> float:
        if self.options.penalty:
            return self.options.penalty
        is_learnt = self.settings.is_pretrained or reads_feature_files(self.settings.backbone)
        return closed_form.PENALTY if is_learnt else _UNTRAINED_PENALTY

    @property
    def _may_veto_recolouring(self) -> bool:
        """The plan has vetted any families, but FedUni's generator is tried on the model itself."""
        is_asked_for = self.options.weight is not None or self.settings.predict_views
        return self.has_counterfactuals and not (self.settings.strengths or is_asked_for)

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        if question == trial_round.QUESTION:
            return trial_round.answer(self, local)
        return solved_head.answer(local, question, self.settings)

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        state = _with_weight(state, self._weight)
        sums = solved_head.gather_moments(state, server, self.task) if self.asks_sites else {}
        if self._may_veto_recolouring:
            head = closed_form.solve_task(self.task, total(sums.values()), self._penalty)
            if not solved_head.survives_recolouring(head, state, server):
                tell("note", "Recolouring destroys the label, so training goes without it.")
                state = _with_weight(state, 0)
                sums = solved_head.gather_moments(state, server, self.task)
        if self.options.closed_form:
            state = self._with_solved_head(state, server, sums)
        return self.with_safe_rate(state, server)

    def _with_solved_head(
        self, state: ServerState, server: ServerRound, sums: solved_head.SumsBySite
    ) -> ServerState:
        """The state with the closed form as its head, and with its forecast for a new site."""
        text, totals = self.zero_shot_head(server), total(sums.values())
        if self.task.is_multi_label and not self.settings.alone:
            solved_head.check_both_sides(totals, server.classes)

        def solve(
            sums: Arrays, penalty: float = self._penalty, depths: int | None = None
        ) -> Tensor:
            head = _SCALE * closed_form.solve_task(self.task, sums, penalty, depths)
            return head if text is None else torch.lerp(head, text, _TEXT_SHARE)

        memory = dict(state.memory)
        if self.settings.fine_tunes and not self.settings.start_from:
            head = solve(totals, self.options.penalty or _PENALTY_BEFORE_TUNING, depths=1)
            memory |= join({"latest": solved_head.as_weights(head)})
        # The forecast needs each domain's own sums, and has been checked on one task only.
        if not self.settings.is_private and self.task.name == "single-label":
            score = solved_head.left_out_accuracy(sums, solve, state, server)
            memory |= {} if score is None else {"forecast": np.asarray(score)}
        weights = state.weights | solved_head.as_weights(solve(totals))
        return replace(state, weights=weights, memory=memory)

    def with_safe_rate(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state with a lower rate for the sites, if the run's would destroy the closed form."""
        settings, options = self.settings, self.options
        trains_backbone = settings.rounds and settings.trained_part == "all"
        wants_trial = options.closed_form and options.trial_round
        share = trial_round.find_rate_share(state, server) if trains_backbone and wants_trial else 1
        if share == 1:
            return state
        lr = share * settings.lr
        tell("note", f"A trial round at lr={settings.lr:g} destroyed the start. Using lr={lr:.2g}.")
        broadcast = state.broadcast | {"rate": np.asarray(share, np.float32)}
        return replace(state, broadcast=broadcast, memory=state.memory | {"lr": np.asarray(lr)})

    def zero_shot_head(self, server: ServerRound) -> Tensor | None:
        """The linear head that gives zero-shot's logits, if there is text to make it from."""
        if not (self.wants_text and self.has_text):
            return None
        try:
            prompts = prompts_for(self.settings, server.classes)
            anchors = prompts.distinct_anchors()
        except PromptError as error:  # the images alone still give a model
            tell("warning", f"{self.name} goes without text. {error}")
            return None
        head = prompts.scale * anchors / math.sqrt(anchors.shape[1])
        return pad(head, (0, sum(server.widths[1:]) + 1))  # inner depths have no text

    def choices(self, state: ServerState) -> dict[str, float]:
        return {key: float(state.memory[key]) for key in ("weight", "lr") if key in state.memory}

    def forecast(self, state: ServerState) -> float | None:
        return float(state.memory["forecast"]) if "forecast" in state.memory else None

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        return averaging.with_latest_weights(state) if _learns_features(self.settings) else state

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        settings, options = self.settings, self.options
        state = super().aggregate(state, updates, server)
        if not _learns_features(settings):
            return state
        # Round n counts as n(n + 1). That needs no knowledge of the last, so a run can be extended.
        share = 3 / (server.number + 2) if options.average else 1
        state = averaging.with_averaged_weights(state, share)
        is_scored = server.number == settings.rounds or not server.number % settings.validate_every
        if is_scored and options.closed_form and not (options.compressor or options.causal):
            return self._with_head_solved_again(state, server)
        return state

    def _with_head_solved_again(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state whose head is the mean of the trained one and a closed form after tuning."""
        try:
            sums = total(solved_head.gather_moments(state, server, self.task).values())
        except RunError:
            if not (self.settings.secure_aggregation and self.settings.quorum):
                raise
            tell("warning", f"A source is away, so round {server.number} has only a trained head.")
            return state
        solved = solved_head.as_weights(
            _SCALE * closed_form.solve_task(self.task, sums, self._penalty)
        )
        head = {name: (state.weights[name] + array) / 2 for name, array in solved.items()}
        return replace(state, weights=state.weights | head)

    def start(self, local: LocalRound) -> None:
        settings, model = self.settings, local.model
        lr = settings.lr * float(local.broadcast.get("rate", 1))
        if _learns_features(settings):
            self.optimizer = local.optimizer(model.backbone.parameters(), lr)
            inside = set(model.backbone.parameters())
            rest = [parameter for parameter in model.parameters() if parameter not in inside]
            rate = _HEAD_RATE * self.optimizer.defaults["lr"]
            self.optimizer.add_param_group({"params": rest, "lr": rate})
        else:
            self.optimizer = local.optimizer(model.parameters(), lr)
        # Families reach a backbone that trains through the training loop: each image comes once,
        # changed. Otherwise a step pairs each image with a counterfactual.
        is_paired = settings.frozen or not settings.strengths
        self.weight = float(local.broadcast["weight"]) if is_paired else 0.0
        self.random = local.random("latents")
        self.generator = None
        if self.weight and not self.settings.frozen:
            network = PerImageGenerator(self.options.texture)
            self.generator = SiteGenerator(local, network, self.options.train_generator, alpha=0.1)

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        model, options = local.model, self.options
        logged: dict[str, Tensor] = {}
        assert isinstance(model, CausalClassifier)
        if self.generator:
            counterfactuals, logged = self.generator.step(images)
            images = torch.cat([images, counterfactuals])
        elif self.weight:  # one of the cached views
            view = 1 + int(torch.randint(self.views.train, ()))
            images = torch.cat([images[:, :1], images[:, view : view + 1]])
        with local.autocast():
            features = model.backbone(images)

        concept = model.compress(features)
        terms = {}
        if model.causal:
            _, _, concept, negative_elbo = model.causal.sample(concept, self.random)
            terms["elbo"] = options.elbo * negative_elbo
        logits = model.head(concept).split(len(labels))
        # Not for cases: to be less sure, attention would turn away from the image that decides.
        smoothing = _LABEL_SMOOTHING if self.settings.fine_tunes else 0.0
        terms["label"] = (1 - self.weight) * model.task.loss(logits[0], labels, smoothing)
        if self.weight:
            terms["counterfactual"] = self.weight * model.task.loss(logits[1], labels)
            gaps = list(map(disagreement, *map(model.task.split_logits, logits)))
            terms["consistency"] = self.weight * options.consistency * torch.stack(gaps).mean()
        loss = torch.stack(list(terms.values())).sum()
        local.descend(loss, self.optimizer, lambda: self.adjust_gradients(local))
        return {"loss": loss, **terms, **logged}

    def adjust_gradients(self, local: LocalRound) -> None:
        # The inner depths are left to the closed form, so that the two heads err differently.
        gradient = local.model.head.get_parameter("weight").grad
        if self.settings.fine_tunes and self.options.closed_form and gradient is not None:
            gradient[:, local.model.backbone.widths[0] :] = 0

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.generator:
            self.generator.save()
        return {}


def _learns_features(settings: Settings) -> bool:
    """Whether rounds change what the head reads: a pretrained backbone, or a case's attention."""
    return settings.fine_tunes or settings.has_cases


def _with_weight(state: ServerState, weight: float) -> ServerState:
    """The state with the counterfactuals' share, for the sites and for `choices`."""
    arrays = {"weight": np.asarray(weight, np.float32)}
    return replace(state, broadcast=arrays, memory=arrays)


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The mean of the two KL divergences between two batches of predictions."""
    p, q = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return ((p.exp() - q.exp()) * (p - q)).sum(dim=1).mean() / 2
