"""The settings that match files with labels, which a run and a site's profile share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from fedcausal_app.errors import InputError
from fedcausal_app.settings.options import Options, below
from fedcausal_app.settings.values import JoinedText, Texts, split_commas

TaskName = Literal["single-label", "multi-label", "cases", "multi-label-cases"]

ANY = "*"
_LEVELS = {
    **dict.fromkeys(("site", "domain", "hospital"), "site"),
    **dict.fromkeys(("class", "label"), "class"),
    **dict.fromkeys(("group", "patient"), "group"),
    **dict.fromkeys((ANY, "-", "_", "any", "ignore"), ANY),
    "split": "split",
    "case": "case",
}


def checked_layout(text: str) -> str:
    """The layout in its usual words. Levels below the last named one need no mention."""
    words = [word.strip(" <>{}").lower() for word in re.split(r"[/\\,]", text.strip("/ "))]
    if words[-1] in ("image", "file"):
        words.pop()
    if strays := [word for word in words if word not in _LEVELS]:
        raise ValueError(
            f"{strays[0]!r} is no level. Join site, class, split, group, case and * (any) with /"
        )
    levels = [_LEVELS[word] for word in words]
    named = [level for level in levels if level != ANY]
    if not {"class", "case"} & {*named} or len(set(named)) < len(named):
        raise ValueError("it needs the level 'class', and each level once, as in site/class/group")
    return "/".join(levels).rstrip(f"/{ANY}")


def _checked_pattern(pattern: str) -> str:
    if pattern.lower() in ("none", "given"):
        return pattern.lower()
    try:
        if re.compile(pattern).groups:
            return pattern
    except re.error as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    raise ValueError(r"it needs brackets around the patient, as in (P\d+)_")


class Columns(Options):
    """A label file's columns. Users write its keys as `columns.label`."""

    path: str | None = Field(None, description="The column with each image's path, name or id.")
    label: JoinedText = Field(
        None, description="The column with the class, or several one-hot columns."
    )
    site: str | None = Field(None, description="The column with the hospital, or `none`.")
    split: str | None = Field(None, description="The column with train, val and test, or `none`.")
    group: str | None = Field(None, description="The column with the patient, or `none`.")
    case: str | None = Field(None, description="The column with the case, or DICOM's `series`.")


def task_name(is_multi_label: bool, has_cases: bool) -> TaskName:
    """The value of `task` for such data."""
    if has_cases:
        return "multi-label-cases" if is_multi_label else "cases"
    return "multi-label" if is_multi_label else "single-label"


class Listing(Options):
    """How files are matched with labels. At a deployed site, only its profile decides this."""

    columns: Columns = Field(Columns.parse({}), exclude=True)
    labels: dict[str, Annotated[str, Field(pattern=r"\S")]] = Field(
        {},
        description="`labels.WORD=CLASS` maps a site's own word. `ignore` leaves its images out.",
    )
    images: Texts = Field(
        (), description="Folders in which a label file's images lie. Unset: its own."
    )
    layout: Annotated[str, AfterValidator(checked_layout)] | None = Field(
        None, description="A folder's levels, such as `site/class/group`. Unset: guessed."
    )
    group_pattern: Annotated[str, AfterValidator(_checked_pattern)] | None = Field(
        None,
        description="A regex whose first group in a path is the patient; `given`; or `none`.",
    )
    finding: JoinedText = Field(
        None, description="One finding, to tell from the rest; or several, or `all`."
    )
    uncertain: Literal["skip", "positive", "negative"] = Field(
        "skip", description="What -1 means in the column of `finding`."
    )
    task: Literal["auto", TaskName] = Field("auto", description="`auto`: as the data is laid out.")
    case_depth: int = Field(
        0, ge=-1, le=32, description="A file's case is the Nth folder above it. -1: it is named."
    )

    @property
    def is_multi_label(self) -> bool:
        """Whether an example has a yes or a no for each of several findings."""
        if self.task != "auto":
            return self.task.startswith("multi-label")
        return self.finding == "all" or len(split_commas(self.finding or "")) > 1

    @property
    def has_cases(self) -> bool:
        """Whether an example is a case of several images. Under `auto`, files may yet say so."""
        if self.task != "auto":
            return self.task.endswith("cases")
        return self.has_cases_named

    @property
    def has_cases_named(self) -> bool:
        """Whether `columns.case` or `layout` says which files make a case."""
        return (self.columns.case or "none").lower() != "none" or "case" in (self.layout or "")

    @property
    def task_name(self) -> TaskName:
        """`task`, or what the other settings imply."""
        return task_name(self.is_multi_label, self.has_cases)

    @property
    def has_groups(self) -> bool:
        """False if `group-pattern=none` has turned all groups off."""
        return self.group_pattern != "none"

    def listing(self) -> dict[str, Any]:
        """Just these settings, by their names in Python."""
        return {name: getattr(self, name) for name in Listing.model_fields}


def with_listing(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flat values, with the keys `columns.*` and `labels.*` gathered under those two names."""
    if "labels" in values:
        raise InputError("'labels' needs a word and its class. Write labels.B=benign, for example.")
    if "columns" in values:
        raise InputError("'columns' needs a role. Write columns.label=NAME, for example.")
    rest = {
        key: value for key, value in values.items() if not key.startswith(("columns.", "labels."))
    }
    columns = Columns.parse(below("columns", values), "columns.")
    return rest | {"columns": columns, "labels": below("labels", values)}
