"""Find labels that are probably one class, spelt in two ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations, islice

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.records import Record

_SHORTEST_WORD, _LONGEST_LABEL, _MOST_PAIRS = 4, 100, 10
_RARE = 0.25  # of the other spelling's images


def near_spellings(records: Iterable[Record]) -> list[tuple[str, str]]:
    """Pairs of labels that differ by a stray character or by one letter, the rarer one first."""
    cells = Counter((record.label, record.domain) for record in records)
    spelt = spellings(label for label, _ in cells)
    counts: Counter[str] = Counter()
    homes = defaultdict(set)
    for (label, domain), count in cells.items():
        counts[spelt[name_key(label)]] += count
        homes[spelt[name_key(label)]].add(name_key(domain))

    def is_suspect(a: str, b: str) -> bool:
        """`horse` and `house` are two classes if both are common, and at one site."""
        is_rare = min(counts[a], counts[b]) <= _RARE * max(counts[a], counts[b])
        return _bare(a) == _bare(b) or is_rare or not homes[a] & homes[b]

    alike = defaultdict(list)
    for label in sorted(counts):
        for variant in {*_variants(label)}:
            alike[variant].append(label)
    pairs = {pair for labels in alike.values() for pair in combinations(labels[:20], 2)}
    found = islice((pair for pair in sorted(pairs) if is_suspect(*pair)), _MOST_PAIRS)
    return [(a, b) if counts[a] < counts[b] else (b, a) for a, b in found]


def _bare(label: str) -> str:
    """Without punctuation. A sign or a decimal point has meaning, as in `HER2+` and `1.5`."""
    return name_key(re.sub(r"(?!(?<=\d)[.,](?=\d))[^\w\s+<>=-]", "", label)) or label


def _variants(label: str) -> Iterator[str]:
    """Two labels that are one slip of the hand apart have one of these in common."""
    yield _bare(label)
    for word in re.finditer(rf"[^\W\d_]{{{_SHORTEST_WORD},}}", label[:_LONGEST_LABEL]):
        for place in range(*word.span()):
            yield _bare(label[:place] + label[place + 1 :])
