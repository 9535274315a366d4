"""What a run tells its user about its sites, at the start and in its result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedcausal_app.clients.hardware import GPU_FLAG, choose_device
from fedcausal_app.datasets.one_site import SIMULATION_ONLY
from fedcausal_app.models import is_published
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.strategies.federation import Federation
from fedcausal_app.strategies.history import Record

_FEW_SITES = 100


def introduction(settings: Settings, federation: Federation) -> str:
    devices = sorted({federation.sites[name].device for name in federation.sources})
    data = "the sites' own images" if federation.is_deployed else settings.data
    return (
        f"{settings.method} on {data}: {len(federation.sources)} sites, "
        f"{'' if settings.dp else f'{sum(federation.examples.values()):,} training images, '}"
        f"{len(federation.classes)} classes, "
        f"{'frozen ' if settings.frozen else ''}{settings.backbone} "
        f"at {federation.plan.preprocessing.size} px, on {', '.join(devices)}"
    )


def is_on_cpu(federation: Federation) -> bool:
    return all(federation.sites[name].device == "cpu" for name in federation.sources)


def warnings_at_start(settings: Settings, federation: Federation) -> Iterator[str]:
    sites = federation.sites
    if federation.is_deployed:
        given = [key.replace("_", "-") for key in SIMULATION_ONLY if getattr(settings, key)]
        if ignored := ["data"] * (settings.data != AT_SITES) + given:
            yield f"Deployed sites read what their profiles name, and ignore: {', '.join(ignored)}."
    elif is_on_cpu(federation) and settings.device == "auto" and choose_device().type == "cuda":
        yield f"This machine has a GPU, but Flower gave the sites none. Add {GPU_FLAG}"
    if settings.dp and settings.dp.unit == "site" and len(federation.sources) < _FEW_SITES:
        yield "Noise that hides a whole site drowns the updates of so few. See 'dp.unit'."
    if settings.secure_aggregation and len(federation.sources) == 2:
        yield "With two sites, each can work out the other's update from the shared weights."
    if settings.secure_aggregation and settings.fraction_train < 1 and not settings.dp:
        yield "Sums over changing sets of sites hide less. Only weighting=equal hides sizes."
    is_trained = settings.pretrained and is_published(settings.backbone)
    if not is_trained and (settings.frozen or not settings.rounds):
        yield f"{settings.backbone} keeps its random weights. Name a pretrained backbone."
    for name, count in zip(federation.classes, federation.class_counts, strict=True):
        if not count:
            yield f"Class {name!r} has no training image: its few all validate. Add more."
    if settings.adapt and federation.targets:
        yield "The targets adapt to their own unlabelled images: they are no longer unseen."
    for site in sites.values():
        yield from site.warnings
    if skipped := [f"{path} ({why})" for s in sites.values() for path, why in s.skipped.items()]:
        yield (f"Skipped {len(skipped)} file(s), such as {skipped[0]}. result.json names them all.")
    for name in federation.targets:
        if unseen := federation.unknown_classes(name):
            yield f"Test {name!r} leaves out classes that no source has: {', '.join(unseen)}."


def warnings_of_faults(records: Sequence[Record]) -> Iterator[str]:
    for key in ("absent", "rejected"):
        faults = defaultdict(list)
        for record in records:
            for site, why in record.get(key, {}).items():
                faults[site].append((record["round"], why))
        for site, found in sorted(faults.items()):
            (number, why), count = found[0], len(found)
            yield f"Site {site!r} was {key} in {count} round(s), first in {number} ({why})."
