"""What a run's settings ask of a site: which code, which weights, and what would leave."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from fedcausal_app.common.field_encoders import FIELD_ENCODERS, SHORT_NAMES
from fedcausal_app.deployment.site.profile import SiteProfile, find_folder
from fedcausal_app.methods import registry
from fedcausal_app.models import is_published
from fedcausal_app.privacy.policy import NOISED, OPEN, SUMMED, WITHHELD, PrivacyPolicy
from fedcausal_app.protocol import replies
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import names_python_object
from fedcausal_app.settings.schema import REFERENCE_METHODS, EngineSettings

_BUILT_IN = {*registry.METHODS, *REFERENCE_METHODS, "auto"}
# These concern only the server, so an approval holds whatever they are.
_SERVERS_OWN = {
    "out",
    "report",
    "report-images",
    "tensorboard",
    "mlflow",
    *EngineSettings.describe(),
}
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

    asked: dict[str, Any]  # the run's flat settings, with `auto` for those that its plan fills in
    settings: Settings  # that this request is to be answered with
    weights_sha256: str
    is_pretrained: bool
    evaluates: str  # as in the plan

    @classmethod
    def of(cls, plan: str) -> Self:
        """Read a `Plan`'s JSON."""
        fields = json.loads(plan)
        settings = Settings.from_flat(fields["settings"])
        asked = _for_sites(
            Settings.from_flat({}).to_flat() | (fields["asked"] or settings.to_flat())
        )
        is_pretrained = settings.pretrained or bool((fields["encoder"] or {}).get("pretrained"))
        evaluates = str(fields.get("evaluates") or "")
        return cls(asked, settings, str(fields["weights_sha256"]), is_pretrained, evaluates)

    @property
    def shown(self) -> dict[str, Any]:
        """What an approval is tied to, beside the code. No `auto` may drop a secure sum later."""
        is_secure = bool(self.settings.secure_aggregation)
        shown = {"secure-aggregation": is_secure, "weights-sha256": self.weights_sha256}
        return self.asked | shown | ({"evaluates": self.evaluates} if self.evaluates else {})

    @property
    def in_force(self) -> dict[str, Any]:
        """This request's settings, where the run has filled in or changed those that it asked."""
        flat = _for_sites(self.settings.to_flat())
        keys = sorted(flat.keys() | self.asked.keys())
        return {key: flat.get(key) for key in keys if flat.get(key) != self.asked.get(key)}

    def differences(self, profile: SiteProfile) -> Iterator[str]:
        """Each setting that names code or weights which the site has not allowed."""
        for flat in (self.asked, self.settings.to_flat()):
            for name in {str(flat.get(key)) for key in ("method", "base-method")} - _BUILT_IN:
                yield f"it names the method {name}"
            if names_python_object(data := str(flat.get("data"))):
                yield f"it names the dataset {data}"
            if (rule := flat.get("server-rule")) not in ("auto", *registry.RULES):
                yield f"it names the server rule {rule}"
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
        needs_no_files &= name not in FIELD_ENCODERS  # whose configurations are on the hub
        is_listed = any(fnmatchcase(name, SHORT_NAMES.get(p, p)) for p in profile.downloads)
        return is_listed or (needs_no_files and not self.is_pretrained)

    @property
    def is_as_asked(self) -> bool:
        """Whether the plan has filled in only what was `auto`."""
        # A strategy's `start` may give another number of rounds, and `auto` names no code.
        changed = {key for key in self.in_force if self.asked.get(key) != "auto"} - {"rounds"}
        changed |= self.in_force.keys() & {"method", "base-method", "backbone", "data"}
        if self.settings.method == "zero-shot":  # scored beside the run, and no less private
            kept = ("backbone", "pretrained", "secure-aggregation", "target", "dp.")
            return not any(key.startswith(kept) for key in changed)
        return not changed

    def leaving(self) -> list[str]:
        """What the installed code would send under these settings, in sentences."""
        if self.evaluates:
            return [
                "Your site's name: as it is.",
                "A finished model's counts and scores on your images: as they are. Nothing trains.",
            ]
        policy = PrivacyPolicy.of(self.settings)
        lines = ["Your site's name and hardware, and the agreed classes' names: as they are."]
        for what, field in _LEAVING.items():
            lines.append(
                f"{what}: {', '.join(sorted(_HOW[rule] for rule in policy.rules(*field)))}."
            )
        return lines


def _for_sites(flat: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key not in _SERVERS_OWN}
