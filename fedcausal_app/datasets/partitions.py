"""Seeded ways to divide images. Every one is disjoint and complete."""

from collections.abc import Sequence

import numpy as np

from fedcausal_app.datasets.types import Indices, Split


def spread(total: int, places: int) -> list[int]:
    """Divide evenly, with the remainder at the end: 10 over 3 is 3, 3, 4."""
    return [(total + place) // places for place in range(places)]


def _shuffled_by_class(labels: Indices, rng: np.random.Generator) -> Indices:
    order = rng.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def deal(labels: Indices, hands: int, rng: np.random.Generator) -> list[Indices]:
    """Positions for each hand, equal to within one image in size and in every class."""
    order = _shuffled_by_class(labels, rng)
    return [np.sort(order[hand::hands]) for hand in range(hands)]


def hold_out(labels: Indices, share: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """The positions kept and those held out, at least one of each, with classes in proportion."""
    order = _shuffled_by_class(labels, rng)
    count = min(max(round(share * len(labels)), 1), len(labels) - 1)
    held = np.zeros(len(labels), dtype=bool)
    held[order[((np.arange(count) + 0.5) * len(labels) / count).astype(np.int64)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def train_and_validation(images: Split, share: float, rng: np.random.Generator) -> dict[str, Split]:
    train, validation = hold_out(images.labels, share, rng)
    return {"train": images.take(train), "validation": images.take(validation)}


def draw_subsets(
    kinds: Sequence[int], size: int, clients: int, rng: np.random.Generator
) -> list[list[int]]:
    """`size` random kinds for each client. With enough clients, no kind is left without one."""
    unused = rng.permutation(kinds).tolist()
    subsets = []
    for _ in range(clients):
        subset, unused = unused[:size], unused[size:]
        others = [kind for kind in kinds if kind not in subset]
        subsets.append(sorted(subset + rng.permutation(others).tolist()[: size - len(subset)]))
    return subsets


def deal_by_subset(
    kinds: Indices, subsets: Sequence[Sequence[int]], rng: np.random.Generator
) -> list[Indices]:
    """Share the images of each kind evenly among the clients whose subset has it."""
    owner = np.full(len(kinds), -1)
    for kind in sorted({kind for subset in subsets for kind in subset}):
        holders = [client for client, subset in enumerate(subsets) if kind in subset]
        positions = rng.permutation(np.flatnonzero(kinds == kind))
        owner[positions] = np.resize(holders, len(positions))
    return [np.flatnonzero(owner == client) for client in range(len(subsets))]
