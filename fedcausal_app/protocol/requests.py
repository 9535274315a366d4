"""What the server sends to a site. Each request names its Flower message type and its reply."""

from typing import ClassVar

from pydantic import Field

from fedcausal_app.protocol import replies
from fedcausal_app.protocol.payload import ArrayGroup, Payload


class Request(Payload):
    """Every request holds the run's plan, since any of them may be a process's first."""

    kind: ClassVar[str]
    reply_type: ClassVar[type[replies.Reply]]

    plan: str = ""  # a `Plan`, as JSON


class RollCall(Request):
    """Asks a node which sites it hosts. A simulated node fills in which of how many it is."""

    kind, reply_type = "query.roll_call", replies.RollCallReply

    is_new_run: bool = False  # if so, a fault in a site's data stops it
    partition: int = 0
    partitions: int | None = None


class SecureStage(Payload):
    """Makes a request one stage of a secure sum, whose reply is a `MaskedReply`."""

    seat: int  # the site's number within the sum
    width: int  # bytes of a digit
    record: bytes  # Flower's keys and shares
    scheme: str  # of the masks and the shares


class SiteRequest(Request):
    """A request to one site. The server's `Exchange` fills in all of these fields."""

    site: str = ""
    fingerprint: str = ""  # that the site's images must still have
    classes: list[str] = Field(default=[])
    round: int = 0
    weights: ArrayGroup = Field(default={})
    broadcast: ArrayGroup = Field(default={})
    frozen_sha256: str = ""  # of the weights that are left out, since the site has them
    noise: float = 0  # under differential privacy, in sensitivities
    total_weight: int = 1  # of all sources, in a secure sum
    secure: SecureStage | None = None


class InitialWeightsRequest(SiteRequest):
    """Asks for the weights to start from, where only the sites know the network."""

    kind, reply_type = "query.initial", replies.InitialWeights


class FrozenWeightsRequest(SiteRequest):
    """Asks whether a site has the frozen weights. If `weights` holds them, the site keeps them."""

    kind, reply_type = "query.frozen", replies.FrozenWeightsReply


class CountRequest(SiteRequest):
    """Asks for the class counts, where the roll call withheld them."""

    kind, reply_type = "query.count", replies.ClassCounts


class SurveyRequest(SiteRequest):
    """Asks a source for the sums that vet interventions on the pretrained encoder.

    Without `families` they are a ridge head's. With them, they show how the `head` in `broadcast`
    fares on validation images that each family has changed.
    """

    kind, reply_type = "query.survey", replies.SurveySums

    families: list[str] = Field(default=[])
    strength: float = Field(default=1, gt=0, le=1)
    most_images: int = Field(default=16, ge=16)


class StatefulRequest(SiteRequest):
    """The base of the requests for which a site loads its private state."""

    last_round: int = 0  # the latest whose update from this site the server took
    has_private_state: bool = False  # whether the site said that it stored some


class Question(StatefulRequest):
    """A question for the method's `answer` hook."""

    kind, reply_type = "query.ask", replies.Answer

    question: str


class TrainRequest(StatefulRequest):
    """Asks a source to train from the weights, and perhaps to score them first."""

    kind, reply_type = "train", replies.TrainReply

    with_validation: bool = False


class ValidationRequest(SiteRequest):
    """Asks a source to score the weights on its validation images."""

    kind, reply_type = "evaluate", replies.ValidationReply


class TestRequest(SiteRequest):
    """Asks a target for its scores, and for the report's sums at these `temperatures`, if any."""

    kind, reply_type = "evaluate.test", replies.TestReply

    temperatures: list[float] = Field(default=[])


class AnalysisRequest(SiteRequest):
    """Asks a source for the report's sums, or to judge what `broadcast` holds fitted to them."""

    kind, reply_type = "evaluate.analyse", replies.AnalysisSums

    weights_sha256: str
    group: int = 0  # the number of the site's domain, which a probe tries to guess


class ModelRequest(SiteRequest):
    """Holds a finished model: its `weights`, and in `broadcast` its flag for odd images."""

    description: str  # the text of `model.json`


class Delivery(ModelRequest):
    """Gives a site the kept model."""

    kind, reply_type = "query.deliver", replies.Receipt


class EvaluationRequest(ModelRequest):
    """Asks a site to score a finished model on its labelled images. It does not keep the model."""

    kind, reply_type = "evaluate.model", replies.EvaluationReply


class StatusRequest(Request):
    """Asks what a site is doing. Its node answers at once, even while its worker is busy."""

    kind, reply_type = "query.status", replies.StatusReply


_ALL: list[type[Request]] = [RollCall, InitialWeightsRequest, FrozenWeightsRequest, CountRequest]
_ALL += [SurveyRequest, EvaluationRequest]
_ALL += [Question, TrainRequest, ValidationRequest, TestRequest, AnalysisRequest, Delivery]
REQUESTS = {request.kind: request for request in _ALL}
