"""A deployed site's profile, which no run can override, and the encoder folders that it lists."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedcausal_app.common.names import name_key
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.models import DINOV2_BASE, DINOV2_SMALL, RESNET, SIGLIP
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import flatten
from fedcausal_app.settings.listing import Columns, Listing, with_listing
from fedcausal_app.settings.values import (
    Classes,
    Device,
    FitChoice,
    Names,
    Precision,
    WindowChoice,
    split_commas,
)
from fedcausal_app.stored.files import file_sha256_once, json_sha256, user_path, visible_files
from fedcausal_app.stored.yaml_files import read_yaml

Folders = Annotated[tuple[Path, ...], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
Modes = Annotated[tuple[Literal["secure-aggregation", "dp"], ...], BeforeValidator(split_commas)]
Accept = Literal["installed", "approved", "any"]
_LARGEST_DELTA = 1e-5  # with a larger one, ε would promise little


def check_site_name(name: str) -> str:
    """The name, if it is safe in paths, systemd units and Flower's registry of nodes."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise InputError(
            f"{name!r} cannot name a site. Use up to 63 letters, digits, '.', '_' and '-'"
        )
    return name


class SiteProfile(Listing):
    """The keys of a site's `site.yaml`."""

    name: Annotated[str, AfterValidator(check_site_name)]
    data: Path = Field(description="A <class>/<image> folder, or a label file.")
    classes: Classes = Field((), description="The agreed class names. Unset: the run's.")
    fit: FitChoice | None = Field(None, description="Unset: the run's.")
    window: WindowChoice | None = Field(None, description="Unset: the run's.")
    role: Literal["train", "evaluate"] = Field("train", description="`evaluate` never trains.")
    domain: str | None = Field(None, description="Sites with like images can share one name.")
    device: Device = "auto"
    precision: Precision | None = Field(None, description="Unset: the run's.")
    threads: int | None = Field(None, ge=1, le=1024, description="Unset: the run's, or all cores.")
    micro_batch: int | None = Field(None, ge=1, description="Most images in memory at once.")
    encoders: Folders = Field((), description="Folders of pretrained weights, matched by hash.")
    accept: Accept = Field("installed", description="What may run here.")
    downloads: Names = Field(
        (DINOV2_SMALL, DINOV2_BASE, SIGLIP, RESNET), description="Backbones that it may download."
    )
    require: Modes = Field((), description="Refuse a run without these privacy modes.")
    max_epsilon: float | None = Field(None, gt=0, description="Refuse a larger or no budget.")
    state: Path = Field(Path("state"), description="Where private state is kept.")
    server: str | None = Field(None, description="HOST:PORT of the federation's proxy.")
    certificate: Path = Field(Path("ca.crt"), description="Of the federation's authority.")
    key: Path = Field(Path("site.key"), description="The site's private key.")

    def applied_to(self, settings: Settings) -> Settings:
        """The settings with this site's way to read its data.

        A run has no say in the listing: it could name the column of patients as the label.
        """
        reading = {"fit": self.fit or settings.fit, "window": self.window or settings.window}
        classes = {"classes": settings.classes or self.classes}
        listing = self.listing() | {"task": settings.task_name}  # `as_listed` has the site's own
        return settings.model_copy(update=listing | reading | classes)

    def as_listed(self, settings: Settings) -> Settings:
        """`applied_to`, for listing the site's data. Not even the run's task has a say in that."""
        return self.applied_to(settings).model_copy(update={"task": self.task})

    @property
    def requires_privacy(self) -> bool:
        """Whether it takes part only under a privacy mode."""
        return bool(self.require or self.max_epsilon)

    def privacy_refusal(self, settings: Settings) -> str | None:
        """Why `require` or `max-epsilon` rules out a run with these settings, if either does."""
        is_target = name_key(self.name) in map(name_key, settings.target)
        if self.requires_privacy and (is_target or self.role == "evaluate"):
            return "it requires privacy, which a target's scores do not have"
        if "secure-aggregation" in self.require and not settings.secure_aggregation:
            return "it requires secure aggregation, among two or more sources"
        dp, most = settings.dp, self.max_epsilon
        if not ("dp" in self.require or most):
            return None
        if not dp or dp.epsilon > (most or dp.epsilon):
            limit = f" to {most:g} or less" if most else ""
            return f"it requires differential privacy. Set 'dp.epsilon'{limit}"
        if dp.delta > _LARGEST_DELTA:
            return f"it requires differential privacy. Set 'dp.delta' to {_LARGEST_DELTA:g} or less"
        return None


def profile_path(given: str | os.PathLike[str]) -> Path:
    """The absolute path of a site's profile, given that file or the site's folder."""
    path = Path(os.path.abspath(user_path(given)))
    return path / "site.yaml" if path.is_dir() else path


def read_profile(path: str | os.PathLike[str]) -> SiteProfile:
    """Read and check a site's profile. Relative paths in it start at its own folder."""
    file = user_path(path).absolute()
    written = read_yaml(file)
    values, keys = flatten(written), SiteProfile.describe() | Columns.describe("columns.")
    if "downloads" in written:  # an empty list allows none, and does not mean the default
        values.setdefault("downloads", ())
    try:
        if "accept" in written and "accept" not in values:
            raise InputError("'accept' is empty. Write installed, approved or any.")
        if strays := {key for key in values if not key.startswith("labels.")} - keys.keys():
            raise unknown("key", min(strays), keys)
        if missing := {"name", "data"} - values.keys():
            raise InputError(f"{min(missing)!r} is missing. Add a line `{min(missing)}: ...`.")
        profile = SiteProfile.parse(with_listing(values))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None

    def place(given: str | Path) -> Path:
        return Path(os.path.abspath(file.parent / user_path(given)))

    paths = {key: place(getattr(profile, key)) for key in ("data", "state", "certificate", "key")}
    images = tuple(str(place(folder)) for folder in profile.images)
    encoders = tuple(map(place, profile.encoders))
    return profile.model_copy(update={**paths, "images": images, "encoders": encoders})


def find_folder(folders: Iterable[Path], weights_sha256: str) -> Path | None:
    """The first folder whose weights have this hash, as `Network.identify` gives it."""
    for folder in folders:
        hashes = [file_sha256_once(path) for path in visible_files(folder, "*.safetensors")]
        if hashes and json_sha256(hashes) == weights_sha256:
            return folder
    return None


def fault_in(folder: Path) -> str | None:
    """Why no run's backbone is likely to match the folder, or could be built from it."""
    names = [path.name for path in visible_files(folder, "*.safetensors")]
    models = {re.sub(r"-\d+-of-\d+", "", name) for name in names}  # shards count as one
    if not models:
        fault = "has no .safetensors file"
    elif len(models) > 1:
        fault = f"has {len(models)} weight files ({', '.join(names)}), where a backbone has one"
    elif not visible_files(folder, "*config.json"):
        fault = "has weights but no config"
    else:
        return None
    return f"{fault}. Make it again with `fedcausal deploy pack`"
