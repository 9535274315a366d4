"""The settings of a new run that some sites have joined or left."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcausal_app.common.events import tell
from fedcausal_app.common.names import name_key, some_of
from fedcausal_app.datasets import has_domains, read_collection
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.experiment.checkpoint import load_origin
from fedcausal_app.experiment.orders import UpdateOrder
from fedcausal_app.experiment.start_from import UNRECORDED, trained_on
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import merge, with_absolute_paths
from fedcausal_app.settings.schema import AT_SITES, LOCAL_ENGINES
from fedcausal_app.settings.trust import check_code_of
from fedcausal_app.stored.result import read_result
from fedcausal_app.stored.run_folder import read_config

# `update` sets some of these itself, and the run's other settings follow from the rest.
_FIXED = {"domains", "sites", "start-from", "continuation", "preset"}
_FIXED |= {"method", "base-method", "backbone", "tune", "frozen"}
_ENCODER = ("backbone", "image-size", "depths")  # which the sites hold, whatever the default is now


def updated_settings(order: UpdateOrder) -> Settings:
    """The settings that the old run was given, before it chose anything, for the new sites."""
    run, changes, add = Path(order.run), order.changes, list(order.add)
    if (stored := read_config(run)) is None:
        raise InputError(f"There is no run in {run}. Give the folder that `fedcausal run` wrote.")
    if fixed := sorted(changes.keys() & _FIXED):
        raise InputError(f"An update cannot change {fixed[0]!r}. Start a new run for that.")
    # A run that lost its quorum to a revoked site has no result, and can be updated all the same.
    origin = load_origin(run / "checkpoint")
    sites: dict[str, Any] = {name: site.model_dump() for name, site in (origin.sites or {}).items()}
    sites = sites or read_result(run)["sites"]
    given = origin.given or stored
    agreed = {"classes": list(order.classes)} if order.classes else {}
    old = Settings.from_flat(stored)
    encoder = {key: old.to_flat()[key] for key in _ENCODER if old.trained_part != "all"}
    asked = with_absolute_paths(Settings.from_flat(merge([agreed, given, encoder, dict(changes)])))
    check_code_of(asked, run, order.trust_code)
    settings = with_defaults(asked.given())
    _check_budget(settings, changes)

    is_deployed = settings.data == AT_SITES or settings.engine not in LOCAL_ENGINES
    roles = _roles(sites, is_deployed, settings)
    leaving = [_among(name, [*roles, *origin.inherited]) for name in order.remove]
    if not is_deployed and add:
        add = [_among(name, _domains_at_hand(settings)) for name in add]
    for name in add:
        if name in leaving:
            raise InputError(f"{name!r} cannot both join and leave. Name it once.")
        if roles.get(name) == "source":
            raise InputError(f"{name!r} already trains in {run}. Leave it out of --add.")
    named = {name_key(name): name for name in (*settings.target, *roles, *add)}
    staying = sorted({*named.values()} - {*leaving})
    if not add and "source" not in map(roles.get, staying):
        raise InputError(f"Without {some_of(leaving)}, no site would train. Remove fewer.")

    moved = set(map(name_key, [*add, *leaving]))
    update: dict[str, Any] = {
        "sites" if is_deployed else "domains": tuple(staying),
        "target": tuple(name for name in settings.target if name_key(name) not in moved),
    }
    if len(settings.clients_per_domain) > 1 and "clients-per-domain" not in changes:
        sources = [name for name, role in roles.items() if role == "source"]
        counts = dict(zip(sorted(sources, key=name_key), settings.clients_per_domain, strict=False))
        trained = sorted({*sources, *add} - {*leaving}, key=name_key)
        update["clients_per_domain"] = tuple(counts.get(name, 1) for name in trained)
    if old.secure_aggregation and not (settings.dp or order.reveal):
        before = {name for name, role in roles.items() if role == "source"}
        held_out = set(map(name_key, update["target"]))
        freed = {name for name in roles if name_key(name) in map(name_key, given.get("target", ()))}
        after = {
            name for name in {*before, *add, *freed} - {*leaving} if name_key(name) not in held_out
        }
        _check_hidden(before, after)
    # The old model must hold nothing of a site that leaves, or that is now held out.
    held = {*origin.inherited, *(name for name, role in roles.items() if role == "source")}
    shunned = {*map(name_key, [*leaving, *update["target"]])}
    if not (leaving or shunned & {*map(name_key, held)}) and settings.method != "local":
        update |= {"start_from": str(run), "continuation": True}
    else:
        update |= {"start_from": _first_start(settings.to_flat(), shunned), "continuation": False}
    if kept := held & {*leaving}:
        tell(
            "note",
            f"{run} and every copy of its model still hold the data of {some_of(kept)}. "
            "Delete them when the new model is in use.",
        )
    return settings.model_copy(update=update)


def _first_start(given: Mapping[str, Any], shunned: set[str]) -> str | None:
    """The user's own `start-from`, behind any updates, if its model holds none of these sites."""
    with suppress(InputError):
        while given.get("continuation"):
            given = load_origin(Path(given["start-from"], "checkpoint")).given
        if not (start := given.get("start-from")):
            return None
        holds = trained_on(Path(start))
        if UNRECORDED not in holds and shunned.isdisjoint(map(name_key, holds)):
            return str(start)
    tell("note", "The new run starts afresh, and not from the model that the old one did.")
    return None


def _roles(sites: Mapping[str, Any], is_deployed: bool, settings: Settings) -> dict[str, str]:
    """The role of each deployed site, or of each domain of a simulation."""
    if not is_deployed and not has_domains(settings):
        raise InputError(f"The sites of {settings.data} are dealt at random. Start a new run.")
    if settings.method == "pooled":
        raise InputError("pooled has no sites to add or remove. Start a new run with 'domains'.")
    roles: dict[str, str] = {}
    for name, site in sites.items():
        key = name.partition("/")[0] if is_deployed else site["domain"]
        if roles.get(key) != "source":  # a source's own test part is a target
            roles[key] = site["role"]
    return roles


def _domains_at_hand(settings: Settings) -> list[str]:
    return list(read_collection(settings.model_copy(update={"domains": ()})).by_domain())


def _among(name: str, names: Iterable[str]) -> str:
    spelt = {name_key(known): known for known in names}
    if name_key(name) not in spelt:
        raise unknown("site", name, spelt.values())
    return spelt[name_key(name)]


def _check_budget(settings: Settings, changes: Mapping[str, Any]) -> None:
    if settings.dp and "dp.epsilon" not in changes:
        raise InputError(
            f"The old run spent ε = {settings.dp.epsilon:g} of the sites' privacy, and a new one "
            "adds its own. To agree to that, give it as --set dp.epsilon=N."
        )


def _check_hidden(before: set[str], after: set[str]) -> None:
    """Refuse two sets of sources whose secure sums differ by one site's."""
    if len(changed := before ^ after) == 1:
        raise InputError(
            f"The two runs' secure sums would differ by those of {min(changed)!r} alone, and so "
            "show the server its class counts and its sums of features. Change two sites at once, "
            "or add --reveal if that site agrees."
        )
