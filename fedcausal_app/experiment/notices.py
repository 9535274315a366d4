"""What a run tells its user about its sites, at the start and in its result."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from fedcausal_app.common.hardware import GPU_FLAG, choose_device, gpu_fault
from fedcausal_app.common.names import counted, name_key, some_of, unit_of, with_example
from fedcausal_app.datasets.checks.classes import describe_confounding, find_confounding
from fedcausal_app.datasets.splits.sites import SIMULATION_ONLY
from fedcausal_app.diagnostics.predictions import only_guesses
from fedcausal_app.evaluation.tables import describe_backbone
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.prompts import described
from fedcausal_app.models import is_published
from fedcausal_app.models.adaptation import describe_adaptation
from fedcausal_app.protocol.replies import ClassCounts
from fedcausal_app.server.federation import Federation
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.stored.run_folder import describe_departure


def notes_at_start(method: FedAvg, federation: Federation) -> Iterator[str]:
    """What is about to run, on what, and with which prompts."""
    settings = method.settings
    yield _introduction(settings, federation)
    yield _budget(settings)
    yield from federation.plan.reasons
    for site in federation.sites.values():
        yield from site.notes
    trains_all = not (settings.frozen or settings.is_tuned)
    is_heavy = is_published(settings.backbone) and trains_all and settings.rounds
    if _is_on_cpu(federation) and is_heavy and not settings.preset:
        yield "A whole backbone trains slowly on a CPU. The preset 'cpu' has a smaller budget."
    if method.wants_text and method.has_text:
        first = described(settings, federation.classes)[0].replace("_", " ")
        yield (
            f"Prompts read like {settings.prompt.replace('{}', first)!r}. "
            "The settings 'prompt' and 'descriptions' change them."
        )
    elif method.wants_text and (method.backbone_family == "clip" or settings.descriptions):
        yield f"{settings.backbone} has no text tower, so {method.name} goes without prompts."


def _introduction(settings: Settings, federation: Federation) -> str:
    devices = sorted({federation.sites[name].device for name in federation.sources})
    data = "the sites' own images" if federation.is_deployed else settings.data
    images, kind = "", "findings" if federation.is_multi_label else "classes"
    if federation.policy.allows(ClassCounts):
        images = f"{federation.total_examples:,} training {unit_of(federation.task)}s, "
    secure = ", under secure aggregation" if settings.secure_aggregation else ""
    return (
        f"{settings.method} on {data}: {counted(len(federation.sources), 'site')}, "
        f"{images}{len(federation.classes)} {kind}, "
        f"{describe_backbone(settings.backbone, settings.trained_part)} "
        f"at {federation.plan.preprocessing.size} px, on {', '.join(devices)}{secure}"
    )


def _budget(settings: Settings) -> str:
    if not settings.rounds:
        return "No rounds of training."
    work = counted(settings.local_epochs or 1, "epoch")
    if settings.local_steps:
        work = counted(settings.local_steps, "step")
    return (
        f"{counted(settings.rounds, 'round')} of {work} at each site, in batches of "
        f"{settings.batch_size}, with {settings.optimizer} at lr={settings.lr:g}, "
        f"{settings.lr_schedule}."
    )


def _is_on_cpu(federation: Federation) -> bool:
    return all(federation.sites[name].device == "cpu" for name in federation.sources)


def warnings_at_start(method: FedAvg, federation: Federation) -> Iterator[str]:
    """What in the settings or the sites' data is probably not as the user meant it."""
    settings, sites = method.settings, federation.sites
    has_words = settings.descriptions or settings.prompt != Settings.model_fields["prompt"].default
    if has_words and not method.has_text:
        yield f"{settings.backbone} has no text tower, so 'prompt' and 'descriptions' do nothing."
    for name in federation.sources:
        if federation.node_of(name) is None:
            yield describe_departure(name, "is not connected", settings.out)
    if federation.is_deployed:
        given = [key.replace("_", "-") for key in SIMULATION_ONLY if getattr(settings, key)]
        of_listing = ("images", "labels", "layout", "group_pattern", "finding")
        given += [key.replace("_", "-") for key in of_listing if getattr(settings, key)]
        given += [f"columns.{role}" for role, name in settings.columns if name]
        if ignored := given if settings.data == AT_SITES else ["data", *given]:
            yield f"Deployed sites read what their profiles name, and ignore: {', '.join(ignored)}."
    elif _is_on_cpu(federation) and settings.device == "auto" and choose_device().type == "cuda":
        yield f"This machine has a GPU, but Flower gave the sites none. Add {GPU_FLAG}"
    elif _is_on_cpu(federation) and settings.device == "auto" and (fault := gpu_fault()):
        yield f"The sites trained on the CPU. {fault}"
    if settings.secure_aggregation and len(federation.sources) == 2:
        yield "With two sites, each can work out the other's update from the shared weights."
    is_random = not (settings.is_pretrained or federation.features)
    if is_random and (settings.frozen or settings.is_tuned or not settings.rounds):
        yield f"{settings.backbone} keeps its random weights. Name a pretrained backbone."
    for name, count in zip(federation.classes, federation.class_counts, strict=True):
        if not count and settings.alone:
            yield f"{settings.alone} has no training image of the class {name!r}."
    if not federation.is_multi_label:
        yield from _confounding(settings, federation)
    for site in sites.values():
        yield from site.warnings
    if skipped := [f"{path} ({why})" for s in sites.values() for path, why in s.skipped.items()]:
        text = f"Skipped {counted(len(skipped), 'file')}. `fedcausal inspect` has the names."
        yield with_example(text, skipped[0])
    for name in federation.targets:
        if unseen := federation.unknown_classes(name):
            yield f"Test {name!r} leaves out classes that no source has: {', '.join(unseen)}."


def _confounding(settings: Settings, federation: Federation) -> Iterator[str]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for site in (federation.sites[name] for name in federation.sources):
        counts[site.domain].update({name_key(k): n for k, n in site.counts["train"].items()})
    spelt = {name_key(name): name for name in federation.classes}
    named = {
        domain: {spelt[key]: n for key, n in by_class.items()}
        for domain, by_class in counts.items()
    }
    if confounding := find_confounding(named):
        is_weighted = settings.balance == "cells"
        remedy = "is on, and reduces that" if is_weighted else "would reduce that"
        yield f"{describe_confounding(confounding)} balance=cells {remedy}."


def warnings_of_labels(federation: Federation, mixed_up: Mapping[str, list[int]]) -> Iterator[str]:
    """The sites at which the kept model scores far under chance on some classes."""
    for site, numbers in mixed_up.items():
        if names := [name for n, name in enumerate(federation.classes) if n in numbers]:
            swap = " ".join(f"labels.{a}={b}" for a, b in zip(names, names[::-1], strict=True))
            fix = f"To swap them back, set at that site: {swap}" if len(names) == 2 else ""
            yield (
                f"At {site!r} the model scores far under chance on {some_of(map(repr, names))}. "
                "That site's labels are probably swapped, or a shortcut that the model has learnt "
                f"is reversed there. {fix}"
            ).strip()


def warnings_of_adapting(tests: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """What `adapt` did at the targets."""
    for name, scores in tests.items():
        if "adaptation" in scores:
            yield f"Test {name!r}: {describe_adaptation(scores['adaptation'])}"


def warnings_of_model(
    settings: Settings, federation: Federation, analysis: Mapping[str, Any]
) -> Iterator[str]:
    """Whether the kept model ignores a class or only guesses, on validation or on a test."""
    groups = {"source validation": analysis["validation"]}
    for name in federation.targets:  # not a benchmark's tests at each p, which are made to fail
        groups[f"test {name}"] = analysis["tests"].get(name)
    ignored, guessing = defaultdict(list), []
    for name, group in groups.items():
        if not group or not sum(group.get("counts", ())):
            continue
        counts, claimed = np.array(group["counts"]), np.array(group["claimed"])
        if missed := list(compress(federation.classes, (counts > 0) & (claimed == 0))):
            ignored[some_of(map(repr, missed))].append(name)
        if only_guesses(group):
            guessing.append(name)
    model = f"The kept model of {settings.method}"
    model += f" at {settings.alone} alone" if settings.alone else ""
    for missed_classes, names in ignored.items():
        yield f"{model} never predicts {missed_classes} on {some_of(names, 4)}."
    if guessing:
        yield f"{model} is no better than guessing on {some_of(guessing, 4)}."
