"""What a run's settings ask of a site: which code, which weights, and what would leave."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from fedcausal_app.deployment.site.profile import SiteProfile, find_folder
from fedcausal_app.methods import registry
from fedcausal_app.models import is_published
from fedcausal_app.privacy.policy import NOISED, OPEN, SUMMED, WITHHELD, PrivacyPolicy
from fedcausal_app.protocol import replies
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import names_python_object
from fedcausal_app.settings.schema import REFERENCE_METHODS, EngineSettings

_BUILT_IN = {*registry.METHODS, *REFERENCE_METHODS, registry.SCOUT, "auto"}
# These concern only the server, so an approval holds whatever they are.
_SERVERS_OWN = {"out", "report", "report-images", "tensorboard", *EngineSettings.describe()}
_CHOSEN = ("tune", "interventions", "average-views")  # by the run, as it goes
_HELPERS = (registry.SCOUT, "zero-shot")  # short runs beside the one that was asked for
_HOW = {
    OPEN: "as they are",
    SUMMED: "only inside a secure sum",
    NOISED: "with noise",
    WITHHELD: "never",
}
_LEAVING: dict[str, tuple[type[replies.Reply], str]] = {
    "Your numbers of images in each class": (replies.ClassCounts, "sums"),
    "Sums of your images' features, by class": (replies.Answer, "sums"),
    "The weights that you train, in each round": (replies.TrainReply, "weights"),
    "Your validation scores and losses": (replies.ValidationReply, "validation"),
    "Confusion counts and histograms for the report": (replies.AnalysisSums, "sums"),
    "Your test scores, if you are a target or have a test part": (replies.TestReply, "tests"),
}


@dataclass(frozen=True)
class Terms:
    """The parts of a request's plan that a site decides on. Reading them imports no method."""

    asked: Settings  # the run's own
    settings: Settings  # that this request is to be answered with
    weights_sha256: str
    is_pretrained: bool

    @classmethod
    def of(cls, plan: str) -> Self:
        """Read a `Plan`'s JSON."""
        found = json.loads(plan)
        settings = Settings.from_flat(found["settings"])
        asked = Settings.from_flat(found["asked"]) if found["asked"] else settings
        is_pretrained = settings.pretrained or bool((found["encoder"] or {}).get("pretrained"))
        return cls(asked, settings, str(found["weights_sha256"]), is_pretrained)

    @property
    def shown(self) -> dict[str, Any]:
        """What an approval is tied to, beside the code."""
        return _for_sites(self.asked) | {"weights-sha256": self.weights_sha256}

    @property
    def in_force(self) -> dict[str, Any]:
        """This request's settings, where the run has filled in or changed those that it asked."""
        asked = _for_sites(self.asked)
        return {k: v for k, v in _for_sites(self.settings).items() if v != asked.get(k)}

    def differences(self, profile: SiteProfile) -> Iterator[str]:
        """Each setting that names code or weights which the site has not allowed."""
        for settings in (self.asked, self.settings):
            for name in {settings.method, settings.base_method} - _BUILT_IN:
                yield f"it names the method {name}"
            if names_python_object(settings.data):
                yield f"it names the dataset {settings.data}"
            if settings.server_rule not in ("auto", *registry.RULES):
                yield f"it names the server rule {settings.server_rule}"
        if not self._allows_backbone(profile):
            yield f"it names the backbone {self.settings.backbone}, which is not allowed"

    def _allows_backbone(self, profile: SiteProfile) -> bool:
        name = self.settings.backbone
        library, _, model = name.partition(":")
        if not is_published(name) or find_folder(profile.encoders, self.weights_sha256):
            return True
        if "local-dir:" in name:  # the site itself refuses it, and says what is missing
            return True
        needs_no_files = (
            library in ("timm", "torchvision") and model.replace(".", "_").isidentifier()
        )
        is_listed = any(fnmatchcase(name, pattern) for pattern in profile.downloads)
        return is_listed or (needs_no_files and not self.is_pretrained)

    @property
    def is_as_asked(self) -> bool:
        """Whether the request's settings are the run's, but for what a run chooses itself."""
        asked, settings = self.asked, self.settings
        if asked.secure_aggregation is None:  # auto
            asked = asked.model_copy(update={"secure_aggregation": settings.secure_aggregation})
        if settings.method in _HELPERS:  # these are built in, but must be no less private
            kept = ("backbone", "pretrained", "secure_aggregation", "dp", "target")
            return all(getattr(asked, key) == getattr(settings, key) for key in kept)
        before, after = asked.to_flat(), settings.to_flat()
        decided = asked.decided({key: after[key] for key in _CHOSEN if after[key] != before[key]})
        unbounded = {"rounds": None}  # a strategy's `start` may give another number
        options = (_for_sites(one) | unbounded for one in (asked, decided))
        return _for_sites(settings) | unbounded in options

    def leaving(self) -> list[str]:
        """What the installed code would send under these settings, in sentences."""
        policy = PrivacyPolicy.of(self.settings)
        lines = ["Your site's name and hardware, and the agreed classes' names: as they are."]
        for what, field in _LEAVING.items():
            lines.append(
                f"{what}: {', '.join(sorted(_HOW[rule] for rule in policy.rules(*field)))}."
            )
        return lines


def _for_sites(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.to_flat().items() if key not in _SERVERS_OWN}
