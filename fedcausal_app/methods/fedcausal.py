"""fedcausal: a head in closed form, then training on counterfactuals of the images.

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

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.common.events import tell
from fedcausal_app.datasets.splits.partitions import cell_weights
from fedcausal_app.errors import InputError
from fedcausal_app.methods import averaging, closed_form, trial_round, vetoes
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.feduni import SiteGenerator
from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.methods.prompts import prompts_for
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes, Update
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, to_arrays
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
# Of a tuned model. A start that fits the sources closely leaves the encoder little to learn, and a
# head that moves as fast as the encoder unsettles it.
_TUNED_PENALTY, _HEAD_RATE, _LABEL_SMOOTHING, _TUNED_VIEWS = 10.0, 0.25, 0.1, 3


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
        if settings.select_by in ("balanced", "auc"):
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
    def wants_interventions(self) -> bool:
        settings = self.settings
        if settings.predict_views or not (settings.frozen or settings.is_tuned):
            return super().wants_interventions
        return self.options.weight != 0

    @property
    def default_views(self) -> int:
        settings = self.settings
        trains_on_families = settings.is_tuned and settings.strengths and self.options.weight != 0
        return _TUNED_VIEWS if trains_on_families and not settings.predict_views else 0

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
        read = 0 if self.settings.is_tuned and not self.settings.predict_views else predict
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
        if not self.settings.is_pretrained:
            return _UNTRAINED_PENALTY
        return _TUNED_PENALTY if self.settings.is_tuned else closed_form.PENALTY

    @property
    def _may_veto_recolouring(self) -> bool:
        """The plan has vetted any families, but FedUni's generator is tried on the model itself."""
        is_asked_for = self.options.weight is not None or self.settings.predict_views
        return self.has_counterfactuals and not (self.settings.strengths or is_asked_for)

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        if question == trial_round.QUESTION:
            return trial_round.answer(self, local)
        # A secure sum over a sample, taken from one over all images, could leave a single site's.
        if self.settings.is_tuned and not self.settings.is_private:
            local = local.sample(closed_form.MOST_SAMPLED)
        split = "validation" if question == "recolouring" else "train"
        features, labels = local.features(split)

        def inputs(*numbers: int) -> Tensor:
            views = (local.features(split, n)[0] if n else features for n in numbers)
            return closed_form.head_inputs(views)

        views, classes = self.views, len(local.classes)
        as_predicted = views.stand_ins[: views.train + 1 - views.hides_image]
        if question == "recall":
            return closed_form.recalls(inputs(*as_predicted) @ local.broadcast["head"].T, labels)
        if question == "recolouring":
            scores = [inputs(number) @ local.broadcast["head"].T for number in (0, 1)]
            return vetoes.correlation_sums(scores, labels, local.least_images)

        weights = torch.ones_like(labels, dtype=torch.float32)
        if self.settings.balance == "cells":
            weights = torch.from_numpy(cell_weights(labels.cpu().numpy())).to(weights)
        if question == "class weights":
            return {"weights": weights @ local.model.task.targets(labels, classes)}
        share = float(local.broadcast["weight"])
        parts = [(1 - share, inputs(0))]
        if share and views.hides_image:
            parts.append((share, inputs(*as_predicted)))
        elif share:
            parts += [(share / views.train, inputs(n)) for n in range(1, views.train + 1)]
        weights = weights / local.broadcast["class-weights"][labels]
        sums = [closed_form.moments(z, labels, part * weights, classes) for part, z in parts]
        return {name: torch.stack([each[name] for each in sums]).sum(dim=0) for name in sums[0]}

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        classes, width = state.weights["head.weight"].shape

        def ask(question: str, shapes: Shapes, sent: Arrays) -> dict[str, Arrays]:
            return server.ask(server.domains, question, replace(state, broadcast=sent), shapes)

        sent = {"weight": np.asarray(self._weight, np.float32)}
        if self.asks_sites:
            totals = total(ask("class weights", {"weights": (classes,)}, {}).values())
            sent["class-weights"] = totals["weights"].astype(np.float32)
            sums = ask("moments", closed_form.moment_shapes(width, classes), sent)
        if self._may_veto_recolouring:
            head = {"head": closed_form.solve(total(sums.values()), self._penalty).numpy()}
            answers = ask("recolouring", vetoes.correlation_shapes(2, classes), head)
            if not vetoes.every_class_remains(*vetoes.mean_correlations(total(answers.values()))):
                tell("note", "Recolouring destroys the label, so training goes without it.")
                sent["weight"] = np.zeros((), np.float32)
                sums = ask("moments", closed_form.moment_shapes(width, classes), sent)
        weight = {"weight": sent["weight"]}
        state = replace(state, broadcast=weight, memory=weight)
        if self.options.closed_form:
            state = self._with_solved_head(state, server, sums)
        return self.with_safe_rate(state, server)

    def _with_solved_head(
        self, state: ServerState, server: ServerRound, sums: dict[str, Arrays]
    ) -> ServerState:
        """The state with the closed form as its head, and with its forecast for a new site."""
        text = self.zero_shot_head(server.classes)

        def finished(ridge: Tensor) -> Tensor:
            return _SCALE * ridge if text is None else torch.lerp(_SCALE * ridge, text, _TEXT_SHARE)

        head = finished(closed_form.solve(total(sums.values()), self._penalty))
        start = to_arrays({"head.weight": head[:, :-1], "head.bias": head[:, -1]})
        memory = dict(state.memory)
        if not self.settings.is_private:  # the forecast needs each domain's own sums
            left_out = closed_form.left_out_heads(sums, server.domains, self._penalty)
            if heads := {site: {"head": finished(h).numpy()} for site, h in left_out.items()}:
                shapes: Shapes = dict.fromkeys(("recall", "sites"), (len(server.classes),))
                answers = server.ask(heads, "recall", state, shapes, heads)
                memory["forecast"] = np.asarray(closed_form.balanced_accuracy([*answers.values()]))
        return replace(state, weights=state.weights | start, memory=memory)

    def with_safe_rate(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state with a lower rate for the sites, if the run's would destroy the closed form."""
        settings, options = self.settings, self.options
        trains_backbone = settings.rounds and not (settings.frozen or settings.is_tuned)
        wants_trial = options.closed_form and options.trial_round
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
        return {key: float(state.memory[key]) for key in ("weight", "lr") if key in state.memory}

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
        smoothing = _LABEL_SMOOTHING if self.settings.is_tuned else 0.0
        terms["label"] = (1 - self.weight) * model.task.loss(logits[0], labels, smoothing)
        if self.weight:
            terms["counterfactual"] = self.weight * model.task.loss(logits[1], labels)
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
