"""How the server and the sites solve `fedcausal`'s head: a few questions, each answered by sums."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.datasets.splits.partitions import cell_weights
from fedcausal_app.errors import InputError
from fedcausal_app.methods import closed_form, vetoes
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Shapes
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.settings import Settings
from fedcausal_app.tasks import Task

SumsBySite = dict[str, Arrays]

# At a site


def answer(local: LocalRound, question: str, settings: Settings) -> dict[str, Tensor]:
    """The site's sums for one of the questions below."""
    task = local.model.task
    # A secure sum over a sample, taken from one over all images, could leave a single site's.
    if settings.fine_tunes and not settings.is_private:
        local = local.sample(closed_form.MOST_SAMPLED)
    if question == "class weights":
        labels = torch.cat([labels for _, labels in local.batches("train")])
        problems = task.problems(labels, len(local.classes))
        members = (one_hot(problem.labels, problem.classes).float() for problem in problems)
        pairs = zip(problems, members, strict=True)
        return {"weights": torch.stack([_image_weights(p.labels, settings) @ m for p, m in pairs])}

    split = "validation" if question == "recolouring" else "train"
    features, labels = local.features(split)
    problems = task.problems(labels, len(local.classes))

    def inputs(*numbers: int) -> Tensor:
        views = (local.features(split, n)[0] if n else features for n in numbers)
        return closed_form.head_inputs(views)

    views, head = local.views, local.broadcast.get("head", torch.empty(0))
    as_predicted = views.stand_ins[: views.train + 1 - views.hides_image]
    if question == "recall":
        return closed_form.recalls(closed_form.scores(inputs(*as_predicted), head), labels)
    if question == "recolouring":
        scores = [closed_form.scores(inputs(number), head) for number in (0, 1)]
        return vetoes.correlation_sums(scores, labels, local.least_images, task)

    # A tuned encoder learns from counterfactuals itself, and its head gains nothing from them.
    share = float(local.broadcast["weight"]) * (views.hides_image or not settings.fine_tunes)
    parts = [(1 - share, inputs(0))]
    if share and views.hides_image:
        parts.append((share, inputs(*as_predicted)))
    elif share:
        parts += [(share / views.train, inputs(n)) for n in range(1, views.train + 1)]
    totals = zip(problems, local.broadcast["class-weights"], strict=True)
    weights = [_image_weights(p.labels, settings) / of_class[p.labels] for p, of_class in totals]
    widths = local.model.backbone.widths
    sums = [
        closed_form.moments_of_task(z, problems, [part * each for each in weights], widths)
        for part, z in parts
    ]
    return {name: torch.stack([each[name] for each in sums]).sum(dim=0) for name in sums[0]}


def _image_weights(labels: Tensor, settings: Settings) -> Tensor:
    if settings.balance != "cells":
        return torch.ones_like(labels, dtype=torch.float32)
    return torch.from_numpy(cell_weights(labels.cpu().numpy())).float().to(labels.device)


# At the server


def gather_moments(state: ServerState, server: ServerRound, task: Task) -> SumsBySite:
    """Each source's sums under the state's weights, with all classes counting equally.

    The state's broadcast has `weight`, the counterfactuals' share.
    """
    sizes = task.problem_sizes(len(server.classes))
    answers = server.ask(
        server.domains, "class weights", state, {"weights": (len(sizes), sizes[0])}
    )
    sent = {"class-weights": total(answers.values())["weights"].astype(np.float32)}
    asked = replace(state, broadcast=state.broadcast | sent)
    widths = server.widths or state.weights["head.weight"].shape[1:]
    return server.ask(answers, "moments", asked, closed_form.shapes_of_task(widths, sizes))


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


def check_both_sides(totals: Arrays, findings: Sequence[str]) -> None:
    """Refuse a finding that the sources never have, or never lack. No one site can know that."""
    for number, name in enumerate(findings):
        if totals[f"{number}/0/zy"][-1].min() < 1e-6:
            raise InputError(
                f"The sources need images with {name!r}, and images without it. A blank cell means "
                "unknown: write 0 where a finding is absent, or leave the finding out."
            )
