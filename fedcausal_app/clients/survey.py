"""A source's answer to a `SurveyRequest`, from the pretrained encoder's features."""

import torch
from torch import Tensor

from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.datasets.splits.partitions import balanced_sample, cell_weights
from fedcausal_app.methods import closed_form, vetoes
from fedcausal_app.models.classifier import to_arrays, to_tensors
from fedcausal_app.models.views import Mix, Views
from fedcausal_app.protocol.replies import SurveySums
from fedcausal_app.protocol.requests import SurveyRequest


def answer_survey(runtime: SiteRuntime, request: SurveyRequest) -> SurveySums:
    """The sums that the request asks for."""
    splits, encoder, least = runtime.splits(request), runtime.encoder, runtime.least_in_a_sum
    assert encoder
    assert runtime.plan.encoder
    if request.families:
        split = balanced_sample(splits["validation"], request.most_images, least)
    elif runtime.policy.is_secure:  # a sample's sum, taken from the whole's, could show one site
        split = splits["train"]
    else:
        split = balanced_sample(splits["train"], closed_form.MOST_SAMPLED, least)

    width = runtime.plan.encoder.widths[0]  # inner blocks see changes that leave the label

    def inputs(family: str | None = None) -> Tensor:
        views = Views(mix=Mix(((family, request.strength),), always=True)) if family else Views()
        features = encoder.features(request.site, split, 1 if family else 0, views)
        return closed_form.head_inputs([torch.from_numpy(features[:, :width])])

    plain, labels = inputs(), torch.from_numpy(split.labels)
    if not request.families:
        problems = runtime.task.problems(labels, len(request.classes))
        weights = [torch.from_numpy(cell_weights(each.labels.numpy())).float() for each in problems]
        sums = closed_form.moments_of_task(plain, problems, weights, [width])
        return SurveySums(sums=to_arrays(sums))
    changed, head = list(map(inputs, request.families)), to_tensors(request.broadcast)["head"]
    scores = [closed_form.scores(each, head) for each in (plain, *changed)]
    sums = vetoes.correlation_sums(scores, labels, least, runtime.task)
    sums["shift"] = torch.stack([vetoes.mean_shift(plain, each) for each in changed])
    return SurveySums(sums=to_arrays(sums | {"sites": torch.ones(())}))
