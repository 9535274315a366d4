"""The server's side of a whole run: roll call, rounds, selection, test, and the files."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from statistics import median
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

import fedcausal_app
from fedcausal_app.arrays import sha256
from fedcausal_app.clients.hardware import GPU_FLAG, choose_device
from fedcausal_app.events import Report, listening
from fedcausal_app.experiment.checkpoint import save_checkpoint
from fedcausal_app.experiment.folder import RunFolder, record_failure
from fedcausal_app.experiment.model import save_model
from fedcausal_app.models import has_text, is_published
from fedcausal_app.settings import Settings
from fedcausal_app.storage import write_json
from fedcausal_app.strategies import SiteStrategy
from fedcausal_app.strategies.federation import Federation
from fedcausal_app.strategies.history import History


def conduct(settings: Settings, grid: Grid, report: Report) -> None:
    strategy = SiteStrategy(settings)
    folder = RunFolder(strategy.settings)
    folder.check_free()
    report({"event": "status", "text": "Reading the images"})
    with listening(report):
        initial = strategy.connect(grid)
    # Claimed only now, so that bad input leaves no folder in the way of a second try.
    folder.claim(_fully_resolved(strategy))
    try:
        _train_and_test(strategy, initial, grid, folder, report)
    except Exception as error:
        record_failure(folder.path, error)
        raise


def _train_and_test(
    strategy: SiteStrategy, initial: ArrayRecord, grid: Grid, folder: RunFolder, report: Report
) -> None:
    settings, federation, started = strategy.settings, strategy.federation, time.monotonic()
    warnings = list(_warnings(settings, federation))
    report({"event": "note", "text": _introduction(settings, federation)})
    is_heavy = is_published(settings.backbone) and not settings.frozen and settings.rounds
    if _is_on_cpu(federation) and is_heavy and not settings.preset:
        report({"event": "note", "text": "This may take hours on a CPU. Try the preset 'cpu'."})
    for warning in warnings:
        report({"event": "warning", "text": warning})
    report({"event": "status", "text": "Starting"})

    def after_round(history: History) -> None:
        folder.log_rounds(history.records)
        save_checkpoint(folder.path / "checkpoint", federation.plan.run_id, history)
        report(_round_event(history, settings.rounds))

    strategy.after_round = after_round
    strategy.start(grid, initial)
    kept = strategy.history.kept
    assert kept is not None  # at least one round has been scored
    save_model(
        folder.path / "model", strategy.method, federation.plan, federation.classes, kept.weights
    )

    report({"event": "status", "text": f"Testing round {kept.number}"})
    result = {
        "method": settings.method,
        "data": settings.data,
        "backbone": settings.backbone,
        "frozen": bool(settings.frozen),
        "predict_views": settings.predict_views,
        "adapted": settings.adapt,
        "seed": settings.seed,
        "rounds": settings.rounds,
        "selected_round": kept.number,
        "selected_weights_sha256": sha256(kept.weights),
        "final_weights_sha256": sha256(strategy.history.state.weights),
        "validation": kept.validation,
        "tests": strategy.test(grid, kept.weights),
        **_zero_shot(settings, grid, report),
        "choices": strategy.method.choices(strategy.history.state),
        "classes": federation.classes,
        "sites": {name: asdict(site) for name, site in federation.sites.items()},
        "warnings": warnings,
        "seconds": round(time.monotonic() - started, 1),
        "versions": {
            "fedcausal": fedcausal_app.__version__,
            **{name: version(name) for name in ("flwr", "torch")},
        },
    }
    write_json(folder.path / "result.json", result)
    report({"event": "finished", "folder": str(folder.path), "result": result})


def _zero_shot(settings: Settings, grid: Grid, report: Report) -> dict[str, Any]:
    """What CLIP scores on the same images with no training, which is the figure to beat."""
    if not (has_text(settings.backbone) and settings.pretrained) or settings.method == "zero-shot":
        return {}
    plain = {"frozen": True, "augment": "none", "predict_views": 0, "adapt": False, "options": {}}
    strategy = SiteStrategy(settings.model_copy(update=plain | {"method": "zero-shot"}))
    with listening(report):
        strategy.start(grid, strategy.connect(grid))
    history = strategy.history
    tests = strategy.test(grid, history.state.weights)
    return {"zero_shot": {"validation": history.records[0]["validation"], "tests": tests}}


def _fully_resolved(strategy: SiteStrategy) -> Settings:
    """The settings, with each automatic choice filled in where all sources made the same one."""
    settings, federation, method = strategy.settings, strategy.federation, strategy.method
    sources = [federation.sites[name] for name in federation.sources]
    update: dict[str, Any] = {
        "clients": None if settings.clients_per_domain else len(sources),
        "image_size": federation.plan.preprocessing.size,
        "local_epochs": None if settings.local_steps else settings.local_epochs or 1,
        "options": method.flat_options(),
    }
    for key in ("device", "precision", "threads"):
        if len(choices := {getattr(site, key) for site in sources}) == 1:
            update[key] = choices.pop()
    return settings.model_copy(update=update)


def _introduction(settings: Settings, federation: Federation) -> str:
    devices = sorted({federation.sites[name].device for name in federation.sources})
    return (
        f"{settings.method} on {settings.data}: {len(federation.sources)} sites, "
        f"{sum(federation.examples.values()):,} training images, "
        f"{len(federation.classes)} classes, "
        f"{'frozen ' if settings.frozen else ''}{settings.backbone} "
        f"at {federation.plan.preprocessing.size} px, on {', '.join(devices)}"
    )


def _is_on_cpu(federation: Federation) -> bool:
    return all(federation.sites[name].device == "cpu" for name in federation.sources)


def _warnings(settings: Settings, federation: Federation) -> Iterator[str]:
    sites = federation.sites
    if _is_on_cpu(federation) and settings.device == "auto" and choose_device().type == "cuda":
        yield f"This machine has a GPU, but Flower gave the sites none. Add {GPU_FLAG}"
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


def _round_event(history: History, rounds: int) -> dict[str, Any]:
    recent = [*history.records[-9:], *([history.unscored] if history.unscored else [])]
    scored = next((r["validation"] for r in reversed(history.records) if r["validation"]), None)
    return {
        "event": "round",
        "round": history.rounds_done,
        "rounds": rounds,
        "accuracy": scored and scored["accuracy"],
        "seconds_left": median(r["seconds"] for r in recent) * (rounds - history.rounds_done),
    }
