"""How the server and the sites solve `fedcausal`'s head: a few questions, each answered by sums."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.datasets.splits.partitions import cell_weights
from fedcausal_app.methods import closed_form, vetoes
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.settings import Settings

SumsBySite = dict[str, Arrays]

# At a site


def answer(local: LocalRound, question: str, settings: Settings) -> dict[str, Tensor]:
    """The site's sums for one of the questions below."""
    # A secure sum over a sample, taken from one over all images, could leave a single site's.
    if settings.fine_tunes and not settings.is_private:
        local = local.sample(closed_form.MOST_SAMPLED)
    if question == "class weights":
        labels = torch.cat([labels for _, labels in local.batches("train")])
        members = local.model.task.targets(labels, len(local.classes))
        return {"weights": _image_weights(labels, settings) @ members}

    split = "validation" if question == "recolouring" else "train"
    features, labels = local.features(split)

    def inputs(*numbers: int) -> Tensor:
        views = (local.features(split, n)[0] if n else features for n in numbers)
        return closed_form.head_inputs(views)

    views, head = local.views, local.broadcast.get("head", torch.empty(0))
    as_predicted = views.stand_ins[: views.train + 1 - views.hides_image]
    if question == "recall":
        return closed_form.recalls(closed_form.scores(inputs(*as_predicted), head), labels)
    if question == "recolouring":
        scores = [closed_form.scores(inputs(number), head) for number in (0, 1)]
        return vetoes.correlation_sums(scores, labels, local.least_images)

    # A tuned encoder learns from counterfactuals itself, and its head gains nothing from them.
    share = float(local.broadcast["weight"]) * (views.hides_image or not settings.fine_tunes)
    parts = [(1 - share, inputs(0))]
    if share and views.hides_image:
        parts.append((share, inputs(*as_predicted)))
    elif share:
        parts += [(share / views.train, inputs(n)) for n in range(1, views.train + 1)]
    weights = _image_weights(labels, settings) / local.broadcast["class-weights"][labels]
    shape = len(local.classes), local.model.backbone.widths
    sums = [closed_form.moments(z, labels, part * weights, *shape) for part, z in parts]
    return {name: torch.stack([each[name] for each in sums]).sum(dim=0) for name in sums[0]}


def _image_weights(labels: Tensor, settings: Settings) -> Tensor:
    if settings.balance != "cells":
        return torch.ones_like(labels, dtype=torch.float32)
    return torch.from_numpy(cell_weights(labels.cpu().numpy())).float().to(labels.device)


# At the server


def gather_moments(state: ServerState, server: ServerRound) -> SumsBySite:
    """Each source's sums under the state's weights, with all classes counting equally.

    The state's broadcast has `weight`, the counterfactuals' share.
    """
    classes = len(server.classes)
    answers = server.ask(server.domains, "class weights", state, {"weights": (classes,)})
    sent = {"class-weights": total(answers.values())["weights"].astype(np.float32)}
    asked = replace(state, broadcast=state.broadcast | sent)
    widths = server.widths or state.weights["head.weight"].shape[1:]
    return server.ask(answers, "moments", asked, closed_form.moment_shapes(widths, classes))


def survives_recolouring(head: Tensor, state: ServerState, server: ServerRound) -> bool:
    """Whether this head still tells every class after FedUni's generator has changed the images."""
    asked = replace(state, broadcast={"head": head.numpy()})
    shapes = vetoes.correlation_shapes(2, len(server.classes))
    answers = server.ask(server.domains, "recolouring", asked, shapes)
    return vetoes.every_class_remains(*vetoes.mean_correlations(total(answers.values())))


def left_out_accuracy(
    sums: SumsBySite, solve: Callable[[Arrays], Tensor], state: ServerState, server: ServerRound
) -> float | None:
    """The sources' balanced accuracy, each under a head that was solved without its domain."""
    if not (heads := closed_form.left_out_heads(sums, server.domains, solve)):
        return None
    own = {site: {"head": head.numpy()} for site, head in heads.items()}
    shapes: Shapes = dict.fromkeys(("recall", "sites"), (len(server.classes),))
    return closed_form.balanced_accuracy([*server.ask(own, "recall", state, shapes, own).values()])


def as_weights(head: Tensor) -> Arrays:
    """A head from `closed_form.solve`, under the model's names."""
    return to_arrays({"head.weight": head[:, :-1], "head.bias": head[:, -1]})
