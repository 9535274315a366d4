"""FedAvg (McMahan et al., AISTATS 2017), the base class of every method."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from torch import Tensor

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.methods.configurable import Configurable, call_hook
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.rules import load_rule
from fedcausal_app.models import has_text, is_published
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier, zero_linear
from fedcausal_app.models.views import Mix, Views
from fedcausal_app.settings import Settings
from fedcausal_app.tasks import Task, task_of

_TUNING_RATES = {"lora": 7e-4, "last-blocks": 5e-5}
_ATTENTION_RATE = 2e-3


class FedAvg(Configurable):
    """Sites minimise cross-entropy, and the server averages their weights.

    A method is a subclass. It sets the traits (class attributes) and overrides the hooks in which
    it differs, and inherits all others. `docs/extending.md` describes both.

    A site makes a new instance for each message, so attributes last one round. What must last
    longer goes in `local.private` at a site, and in the `ServerState` at the server.
    """

    name: ClassVar[str] = "fedavg"  # the prefix of its own settings, and what presets match
    backbone_family: ClassVar[Literal["trained", "frozen", "either", "clip"]] = "trained"
    weighting: ClassVar[str] = "examples"  # what `weighting=auto` means
    default_server_rule: ClassVar[str] = "mean"  # what `server-rule=auto` means
    trains: ClassVar[bool] = True  # if not, the run ends after `begin`
    takes_steps: ClassVar[bool] = True  # if not, a site's round is `start` and `finish` alone
    step_cost: ClassVar[float] = 1  # roughly, in FedAvg's steps
    head_cost: ClassVar[float] = 1  # of all that follows the backbone, in linear heads
    caveat: ClassVar[str] = ""  # printed below a comparison that has this method
    standardises_features: ClassVar[bool] = False  # before they reach the head
    chooses_tuning: ClassVar[bool] = False  # whether `tune=auto` may mean LoRA for it
    learnt_broadcast: ClassVar[tuple[str, ...]] = ()  # its arrays that `start-from` carries over
    budget_shares: ClassVar[dict[str, float]] = {}  # of the DP budget, for `begin`'s questions
    # Of `begin`, asked again later. Their secure sums need every source, as the start's do.
    repeated_questions: ClassVar[tuple[str, ...]] = ()
    # A subclass loses each of these if it overrides a hook that it vouches for, until it sets it.
    sums_suffice: ClassVar[bool] = True  # the server's hooks need only the mean of the replies
    has_per_image_form: ClassVar[bool] = True  # `PerImage` may train in its place
    handles_any_task: ClassVar[bool] = True  # it reads labels only through `local.model.task`

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.task: Task = task_of(settings)
        if settings.task_name != "single-label":
            _check_task(type(self), settings)
        if settings.rounds == 0 and not (self.starts_ready or settings.start_from):
            raise InputError(f"{self.name} starts untrained, so 'rounds' must be 1 or more.")
        if settings.predict_views and settings.predict_views != self.views.predict:
            raise InputError(
                f"{self.name} does not train for 'predict-views'. Unset it, or use fedcausal."
            )
        if settings.is_tuned and not is_published(settings.backbone):
            raise InputError(
                f"tune={settings.tune} needs a pretrained backbone, such as "
                f"hf:facebook/dinov2-small. {settings.backbone} has none: unset 'tune'."
            )
        if settings.precision == "int8" and not settings.frozen:
            raise InputError(
                "A backbone cannot train in int8. Set tune=head, or train without it and give "
                "precision=int8 to `evaluate` and `predict`."
            )
        if settings.depths and not may_read_depths(type(self), settings):
            raise InputError(
                "'depths' needs a frozen or tuned encoder, and a method that does not match its "
                "features to text. Unset it."
            )
        default = self.default_server_rule
        rule = default if settings.server_rule == "auto" else settings.server_rule
        if rule != default and (default != "mean" or not self.trains):
            why = "is a server rule itself" if self.trains else "has no updates to join"
            raise InputError(
                f"{self.name} {why}, so it cannot run under {rule}. Unset 'server-rule'."
            )
        self.server_rule = load_rule(rule)(settings)
        self.check_settings()

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
        """The settings that suit this method, with keys as users write them.

        Called before a run starts. `settings` hold the card's and the user's values, with
        `backbone` and `frozen` filled in. The result overrides the card; a preset, a profile and
        the user override it. Add to what `super()` returns.
        """
        if settings.has_cases or settings.is_tuned:
            budget = {"rounds": 24, "local-steps": 4, "batch-size": 16, "validate-every": 4}
            lr = _ATTENTION_RATE if settings.has_cases else _TUNING_RATES[settings.tune]
            return budget | {"lr": lr, "lr-schedule": "cosine"}
        return {"rounds": 20, "lr": 1e-3, "lr-schedule": "cosine"} if settings.frozen else {}

    def check_settings(self) -> None:
        """Raise `InputError` if the method cannot work with `self.settings` and `self.options`.

        Called whenever an instance is made, so it should be quick and read no files.
        """

    def check_backbone(self) -> None:
        """Raise `InputError` if the method cannot work with its backbone.

        Called before the sites are contacted. It may read the backbone's files.
        """

    def prepare_for_privacy(self) -> None:
        """Replace `self.options` with ones that the run's privacy mode allows.

        Called on each new instance, under secure aggregation or differential privacy only.
        """

    @cached_property
    def has_text(self) -> bool:
        """Whether the backbone has a text tower."""
        return has_text(self.settings.backbone)

    @property
    def wants_text(self) -> bool:
        """Whether the method makes prompts of the class names, given a text tower."""
        return False

    @property
    def asks_sites(self) -> bool:
        """Whether the server calls `server.ask`. By default: whether `answer` is overridden."""
        return type(self).answer is not FedAvg.answer

    @property
    def starts_ready(self) -> bool:
        """Whether `begin` gives a usable model, which is then scored and may be kept as round 0."""
        return not self.trains

    @property
    def start_margin(self) -> float:
        """How much better than a trained round that start must validate, to be kept."""
        return 0.0

    @property
    def options_allow_per_image(self) -> bool:
        """False if the options put more than a linear layer after the backbone."""
        return True

    @property
    def views(self) -> Views:
        """How many fixed counterfactuals of each image it trains on and predicts from."""
        settings = self.settings
        mix = Mix(tuple(settings.strengths.items())) if settings.strengths else None
        count = settings.average_views or 0
        return Views(predict=count, mix=mix, with_image=True) if count else Views(mix=mix)

    @property
    def wants_interventions(self) -> bool:
        """Whether an unset `interventions` means all the families that the label survives."""
        return bool(self.settings.augment == "interventions" or self.settings.average_views)

    def flat_options(self) -> dict[str, Any]:
        """The method's and its rule's settings, defaults included, as users write them."""
        return {
            f"{owner.name}.{key}": value
            for owner in (self, self.server_rule)
            for key, value in owner.options.model_dump(mode="json", by_alias=True).items()
        }

    @property
    def reads_training_images(self) -> bool:
        """If not, a frozen encoder skips them."""
        return self.trains or type(self).answer is not FedAvg.answer

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        """The shared model: `backbone`, which gives `backbone.width` features, and a head.

        Called at the server, at each site and when a saved model is loaded, so it must build the
        same layers every time. A parameter that it leaves with `requires_grad=False`
        does not travel in the rounds.
        """
        # A random head would send noise into a pretrained backbone in the first steps.
        return Classifier(backbone, zero_linear(backbone.width, len(classes)))

    # At a site

    def start(self, local: LocalRound) -> None:
        """Prepare a site's round: make the optimisers, and read `local.private`.

        Called before the first step, when `local.model` holds the server's weights. The default
        `step` needs the `self.optimizer` that this makes.
        """
        self.optimizer = local.optimizer(local.model.parameters())

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        """The scalar to minimise on one batch. The default `step` calls it, under autocast.

        `images` are pixels, or cached features if the backbone is frozen; `local.model` takes
        either. `labels` are indices into `local.classes`, unless the task is multi-label.
        """
        return local.model.task.loss(local.model(images), labels)

    def adjust_gradients(self, local: LocalRound) -> None:
        """Change the parameters' `.grad` in place.

        The default `step` calls it between the backward pass and the optimiser's step.
        """

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Train on one batch, and return the scalars to log, by name.

        Called for each batch, or each micro-batch. Override it to use several optimisers or
        passes, and take every optimiser step through `local.descend`.
        """
        with local.autocast():
            loss = call_hook(self.loss, local, images, labels)
        local.descend(loss, self.optimizer, lambda: self.adjust_gradients(local))
        return {"loss": loss}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        """Update `local.private`, and return what to send beside the weights.

        Called after the round's last step. The server finds the result in `update.extras`.
        """
        return {}

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        """The site's reply to `server.ask(sites, question, state)`.

        `local.model` and `local.broadcast` come from that `state`. Changes to the model or to
        `local.private` are not kept.
        """
        raise NotImplementedError(f"{self.name} has no answer to {question!r}")

    # At the server

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state that the first round starts from, given one with the initial weights.

        Called before the first round. It is called again if a site is lost while it asks, and
        not when a run resumes from a checkpoint.
        """
        return state

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        """The state that this round's sites train from.

        Called at the start of every round, where it can ask the sites something first.
        """
        return state

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """The state after this round. By default, the server rule joins the updates' weights.

        Called when the sites have trained, with the state that `prepare` returned. `updates` have
        been checked, and are in site order. Sites that failed or were not sampled have none.
        """
        weights = [self.weight_of_site(update.examples) for update in updates]
        return self.server_rule.aggregate(state, updates, weights, server)

    def choices(self, state: ServerState) -> dict[str, float]:
        """The values that the method chose for itself, for `choices` in `result.json`.

        Called once, with the last round's state.
        """
        return {}

    def forecast(self, state: ServerState) -> float | None:
        """The score to expect at a new site, if the method has one from sources that it left out.

        Called once, with the last round's state.
        """
        return None

    def average(self, updates: Sequence[Update], part: str = "weights") -> Arrays:
        """The weighted mean of the updates' `weights` or `extras`, for use in `aggregate`.

        Under a robust server rule it is that rule's median or trimmed mean. Integers are rounded.
        """
        parts: list[Arrays] = [getattr(update, part) for update in updates]
        for name in parts[0] if part == "extras" else ():
            if len({arrays[name].shape for arrays in parts}) > 1:
                raise RunError(f"Sites sent {name!r} in different shapes, so it has no mean.")
        weights = [self.weight_of_site(update.examples) for update in updates]
        return self.server_rule.average(parts, weights)

    def weight_of_site(self, examples: int) -> int:
        """How much a site with this many training images counts in an average.

        Called at the server, and under secure aggregation at the sites too.
        """
        default = "equal" if self.settings.balance == "cells" else self.weighting
        rule = default if self.settings.weighting == "auto" else self.settings.weighting
        return examples if rule == "examples" else 1


def trait_covers(method: type[FedAvg], trait: str, hooks: set[str]) -> bool:
    """Whether the trait is true, and was set in or below each class that defines one of `hooks`."""
    promising = [cls for cls in method.__mro__ if vars(cls).get(trait)]
    covered = {ancestor for cls in promising for ancestor in cls.__mro__}
    defining = {cls for cls in method.__mro__ if hooks & vars(cls).keys()}
    return bool(getattr(method, trait)) and defining <= covered


def _check_task(method: type[FedAvg], settings: Settings) -> None:
    """Refuse what cannot work with several findings, or with cases."""
    if not trait_covers(method, "handles_any_task", {"start", "loss", "step", "finish", "answer"}):
        is_users = ":" in settings.algorithm
        hint = " If it can, give its class `handles_any_task = True`." if is_users else ""
        raise InputError(
            f"{settings.algorithm} cannot do task={settings.task_name}. Use fedcausal, fedavg, "
            f"fedprox, scaffold, moon, fedsam, feddg-ga or fedomg.{hint}"
        )
    unfit: dict[str, object] = {"adapt": settings.adapt, "predict-views": settings.predict_views}
    if settings.has_cases:
        unfit |= {"tune": settings.is_tuned, "frozen": not settings.frozen}
        unfit |= {"interventions": settings.strengths, "average-views": settings.average_views}
    if key := next(filter(unfit.get, unfit), None):
        is_of_cases = settings.has_cases and key != "adapt"
        why = " A case's images are encoded once, as they are." if is_of_cases else ""
        raise InputError(f"This {key!r} does not go with task={settings.task_name}.{why} Unset it.")


def may_read_depths(method: type[FedAvg], settings: Settings) -> bool:
    """Whether the encoder is frozen or tuned, and its features need not match a text tower's."""
    return settings.trained_part != "all" and method.backbone_family != "clip"
