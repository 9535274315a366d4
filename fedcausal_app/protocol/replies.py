"""What a site sends to the server. `privacy.policy` says which fields may leave it, and how."""

from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat

from fedcausal_app.common.names import without_example
from fedcausal_app.protocol.payload import ArrayGroup, Payload
from fedcausal_app.settings.listing import TaskName

Count = Annotated[int, Field(ge=0, le=10**9)]
Scores = dict[str, int | float | None]  # by metric. A test of one class has no AUC
Figures = dict[str, Count | FiniteFloat | tuple[FiniteFloat, FiniteFloat] | None]  # or intervals
Details = dict[str, tuple[FiniteFloat, FiniteFloat] | dict[str, Figures]]  # intervals, and findings
Layout = list[tuple[str, list[int]]]  # each array's name and shape
Activity = Literal[
    "idle",
    "starting",
    "reading",
    "encoding",
    "computing",
    "training",
    "validating",
    "testing",
    "scoring the model",
    "busy with another run",
]


class Reply(Payload):
    """A site's answer. A field that a privacy mode withholds has its default."""


class SiteInfo(Reply):
    """What the server learns of one site at the roll call."""

    name: str = Field(min_length=1)
    role: Literal["source", "target"]
    domain: str
    task: TaskName = "single-label"
    features: str = Field(default="", pattern=r"^(features/[\w.-]{1,40}/\d{1,4})?$")  # of its files
    case_depth: int = Field(default=0, ge=-1, le=4096)
    counts: dict[str, dict[str, Count]] = Field(default={})  # split: class or finding: examples
    examples: Count = 0  # that train, where its findings' counts do not add up to that
    skipped: dict[str, str] = Field(default={})  # file: why it cannot be read
    warnings: list[str] = Field(default=[])
    notes: list[str] = Field(default=[])  # how its data was read
    scale: Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)] | None = None
    window: str = Field(default="", max_length=60)  # that its profile sets in place of the run's
    device: str
    precision: str
    threads: int
    fingerprint: str = ""  # of its images

    @property
    def classes(self) -> set[str]:
        """The names of the classes that the site has."""
        return {name for counts in self.counts.values() for name in counts}

    def without_file_names(self) -> Self:
        """What may be stored, or leave a deployed site."""
        reasons = map(without_example, self.skipped.values())
        return self.replace(
            skipped={f"file {number}": why for number, why in enumerate(reasons, 1)},
            warnings=list(map(without_example, self.warnings)),
            notes=list(map(without_example, self.notes)),
        )


class RollCallReply(Reply):
    """The sites that one node hosts."""

    sites: list[SiteInfo]
    partitions: int | None = Field(ge=1)  # how many nodes a simulation has


class InitialWeights(Reply):
    """A site's own network, and the names of its parameters that do not train."""

    weights: ArrayGroup = Field(default={})
    frozen: list[str]


class FrozenWeightsReply(Reply):
    """Whether the site now has the weights that the rounds leave out."""

    is_held: bool


class Sums(Reply):
    """The base of the replies that are sums over a source's images."""

    sums: ArrayGroup = Field(default={})


class ClassCounts(Sums):
    """A source's training examples: of each class as `counts`, and in all as `examples`."""


class SurveySums(Sums):
    """A source's part of the totals from which interventions are vetoed."""


class Answer(Sums):
    """What a method's `answer` hook returned."""


class AnalysisSums(Sums):
    """A source's sums for calibration and the report, and the classes that it seems to mix up."""

    mixed_up: list[Count] = Field(default=[])


class ValidationReply(Reply):
    """The scores of the server's weights on a source's validation images."""

    validation: Scores | None = None


class TrainReply(ValidationReply):
    """A source's update. Frozen parameters that did not change are not among its `weights`."""

    weights: ArrayGroup = Field(default={})
    extras: ArrayGroup = Field(default={})  # what the method's `finish` hook returned
    losses: dict[str, float] = Field(default={})
    weight: float = 1  # of the site in a secure sum. Elsewhere the server knows it already
    seconds: float = 0
    has_private_state: bool = False


class TestReply(Reply):
    """A target's scores by test. The sums of its Nth test are named `N/...`."""

    tests: dict[str, Scores] = Field(min_length=1)
    details: dict[str, Details] = Field(default={})  # by test
    prediction_sums: ArrayGroup = Field(default={})
    feature_sums: ArrayGroup = Field(default={})
    mixed_up: list[Count] = Field(default=[])  # classes, as in `AnalysisSums`


class EvaluationReply(Reply):
    """A finished model's counts and scores at a site, under the keys that `evaluate` gives them."""

    scores: Figures
    classes: dict[str, Figures]
    by_patient: dict[str, Figures] | None
    images: Literal["new", "validation", "perhaps trained on"]
    omits_small_classes: bool


class Receipt(Reply):
    """The hash of the model's weights, as the site has stored them."""

    weights_sha256: str


class StatusReply(Reply):
    """What a site is doing. `done` and `total` are images, and 0 under a privacy mode."""

    activity: Activity
    done: Count = 0
    total: Count = 0
    lacks_cpu: bool = False
    lacks_memory: bool = False


class MaskedReply(Reply):
    """One stage of a secure sum. At one of them, it holds another reply under masks."""

    stage: bytes  # Flower's keys and shares
    scheme: str  # of the masks and the shares
    masked: ArrayGroup = Field(default={})
    layouts: tuple[Layout, Layout] = ([], [])  # of the values in the fine and the wide format
    dtypes: dict[str, str] = Field(default={})
    public: str = "{}"  # the other reply's open fields, as JSON
