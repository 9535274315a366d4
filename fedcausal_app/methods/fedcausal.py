"""fedcausal: a head in closed form, then training on counterfactuals of the images.

`docs/methods.md` explains it.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from fedcausal_app.common.events import tell
from fedcausal_app.compatibility import FIRST
from fedcausal_app.errors import InputError
from fedcausal_app.methods import averaging, closed_form, trial_round
from fedcausal_app.methods.causal_classifier import CausalClassifier
from fedcausal_app.methods.counterfactuals import SiteGenerator
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.methods.prompts import prompts_for
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, to_arrays
from fedcausal_app.models.generator import PerImageGenerator
from fedcausal_app.models.text import PromptError
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import NONE

# Of a tuned model. A head that moves as fast as the encoder, or starts timid, unsettles it.
_HEAD_RATE, _LEAST_SCALE, _LABEL_SMOOTHING = 0.25, 6.0, 0.1
# A start that fits the sources closely leaves the encoder little to learn.
_LOOSE_PENALTY = 10.0


class FedCausal(FedAvg):
    """Starts from a closed-form linear head, then trains on images and their counterfactuals."""

    name = "fedcausal"
    options: FedCausalOptions
    backbone_family = "either"
    step_cost = 2.2
    standardises_features = True
    chooses_tuning = True
    sums_suffice = True
    has_per_image_form = True

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
        defaults = super().default_settings(settings)
        has_start = settings.options.get("dp.unit") != "site"
        if settings.frozen and has_start:  # a closer fit to the sources costs accuracy elsewhere
            defaults["lr"] = 1e-4
        if settings.predict_views:  # it then never predicts from the image itself
            defaults[f"{cls.name}.consistency"] = 0
        if settings.select_by in ("balanced", "auc") and settings.compatibility != FIRST:
            defaults["balance"] = "cells"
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
        return 0.05 if self.settings.is_tuned else 0.0

    @property
    def wants_text(self) -> bool:
        return self.options.text and self.options.closed_form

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
        return self.options.weight != 0 and bool(settings.strengths or may_recolour)

    @property
    def leaves_to_sources(self) -> set[str]:
        settings = self.settings
        if settings.predict_views or not (settings.frozen or settings.is_tuned):
            return super().leaves_to_sources
        return set() if self.options.weight == 0 else {"interventions", "average-views"}

    def prepare_for_privacy(self) -> None:
        changes: dict[str, object] = {}
        if self.settings.dp or self.settings.compatibility == FIRST:  # each fold would cost budget
            changes["leave_out"] = False
        if self.settings.dp and self.settings.dp.unit == "site":
            if not self.settings.rounds:
                raise InputError("A whole site's noise would drown the closed form. Set 'rounds'.")
            weight = 0.5 if self.options.weight is None else self.options.weight
            changes |= {"closed_form": False, "weight": weight}
        self.options = self.options.model_copy(update=changes)

    @property
    def asks_sites(self) -> bool:
        return self.options.closed_form or len(self.weights_to_try()) > 1

    @property
    def views(self) -> Views:
        views = super().views
        predict = self.settings.predict_views or views.predict
        read = 0 if self.settings.is_tuned and not self.settings.predict_views else predict
        train = max(self.options.views, read) if self.has_counterfactuals else 0
        return replace(views, train=train, predict=predict, texture=self.options.texture)

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return CausalClassifier(backbone, len(classes), self.options)

    def weights_to_try(self) -> Sequence[float]:
        """The candidates for the counterfactuals' share of the loss."""
        if not self.has_counterfactuals:
            return [0.0]
        if self.options.weight is not None:
            return [self.options.weight]
        if self.settings.predict_views:  # a backbone trained on counterfactuals alone is unstable
            return (0.5, 0.75, 1.0) if self.settings.frozen else [0.5]
        return [0.5] if self.settings.strengths else (0.0, 0.25, 0.5)  # families are vetted

    def penalties_to_try(self) -> Sequence[float]:
        """The candidates for the ridge's penalty."""
        if self.options.penalty:
            return [self.options.penalty]
        return closed_form.TUNING_PENALTIES if self.settings.is_tuned else closed_form.PENALTIES

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        if question == trial_round.QUESTION:
            return trial_round.answer(self, local)
        views = self.views
        if self.settings.is_tuned:  # the start is scored on the views that it was fitted to
            local = closed_form.for_tuning(local, self.settings)
            views = replace(views, predict=min(views.predict, views.train))
        return closed_form.answer(local, question, views, self.settings)

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        weights = self.weights_to_try()
        chosen = {}
        if not self.options.leave_out:
            server = replace(server, domains=dict.fromkeys(server.domains, "all"))
        if self.asks_sites:
            solver = closed_form.ClosedForm(state, server, weights, self.settings)
            text = self.zero_shot_head(server.classes)
            head, choice = solver.fit(self.penalties_to_try(), text)
            weights, forecast = [choice.weight], choice.accuracy
            if self.settings.is_tuned:
                if choice.penalty >= 1 and not self.options.penalty:
                    head, choice = solver.fit([_LOOSE_PENALTY], text)
                scale = max(choice.scale, _LEAST_SCALE)
                head, choice = head * (scale / choice.scale), replace(choice, scale=scale)
            if self.options.closed_form:
                start = to_arrays({"head.weight": head[:, :-1], "head.bias": head[:, -1]})
                state = replace(state, weights=state.weights | start)
                chosen = asdict(choice)
                if solver.judges_all_classes:
                    chosen["forecast"] = forecast
        weight = {"weight": np.asarray(weights[0], np.float32)}
        memory = {name: np.asarray(value) for name, value in chosen.items()}
        return self.with_safe_rate(replace(state, broadcast=weight, memory=weight | memory), server)

    def with_safe_rate(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state with a lower rate for the sites, if the run's would destroy the closed form."""
        settings, options = self.settings, self.options
        trains_backbone = settings.rounds and not (settings.frozen or settings.is_tuned)
        wants_trial = (
            options.closed_form and options.trial_round and settings.compatibility != FIRST
        )
        share = trial_round.find_rate_share(state, server) if trains_backbone and wants_trial else 1
        if share == 1:
            return state
        lr = share * settings.lr
        tell("note", f"A trial round at lr={settings.lr:g} destroyed the start. Using lr={lr:.2g}.")
        broadcast = state.broadcast | {"rate": np.asarray(share, np.float32)}
        return replace(state, broadcast=broadcast, memory=state.memory | {"lr": np.asarray(lr)})

    def zero_shot_head(self, classes: Sequence[str]) -> Tensor | None:
        """The linear head that gives zero-shot's logits, if there is text to make it from."""
        if not (self.wants_text and self.has_text):
            return None
        try:
            prompts = prompts_for(self.settings, classes)
            anchors = prompts.distinct_anchors()
        except PromptError as error:  # the images alone still give a model
            tell("warning", f"{self.name} goes without text. {error}")
            return None
        return pad(prompts.scale * anchors / math.sqrt(anchors.shape[1]), (0, 1))

    def choices(self, state: ServerState) -> dict[str, float]:
        own = [*(field.name for field in fields(closed_form.Choice)), "lr"]
        return {name: float(state.memory[name]) for name in own if name in state.memory}

    def forecast(self, state: ServerState) -> float | None:
        return float(state.memory["forecast"]) if "forecast" in state.memory else None

    @property
    def averages(self) -> bool:
        """Whether the model is an average of the rounds' weights."""
        return self.options.average and self.settings.is_tuned

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        return averaging.with_latest_weights(state) if self.averages else state

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        state = super().aggregate(state, updates, server)
        return averaging.with_averaged_weights(state, server.number) if self.averages else state

    def start(self, local: LocalRound) -> None:
        settings, model = self.settings, local.model
        lr = settings.lr * float(local.broadcast.get("rate", 1))
        if settings.is_tuned:
            self.optimizer = local.optimizer(model.backbone.parameters(), lr)
            inside = set(model.backbone.parameters())
            rest = [one for one in model.parameters() if one not in inside]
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
        smoothing = _LABEL_SMOOTHING if self.settings.is_tuned else 0.0
        label_loss = cross_entropy(logits[0], labels, label_smoothing=smoothing)
        terms["label"] = (1 - self.weight) * label_loss
        if self.weight:
            terms["counterfactual"] = self.weight * cross_entropy(logits[1], labels)
            terms["consistency"] = self.weight * options.consistency * disagreement(*logits)
        loss = torch.stack(list(terms.values())).sum()
        local.descend(loss, self.optimizer)
        return {"loss": loss, **terms, **logged}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.generator:
            self.generator.save()
        return {}


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """The mean of the two KL divergences between two batches of predictions."""
    p, q = first.log_softmax(dim=1), second.log_softmax(dim=1)
    return ((p.exp() - q.exp()) * (p - q)).sum(dim=1).mean() / 2
