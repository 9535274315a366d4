"""Leave-domains-out: a target domain only tests, and every other is divided among clients."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedcausal_app.common.names import name_key
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.common.windows import Scale, describe_differences, distinct_scales
from fedcausal_app.datasets.cache.images import DecodedDomain, check_readable, decode_domain
from fedcausal_app.datasets.checks.classes import class_faults, finding_faults
from fedcausal_app.datasets.checks.duplicates import describe_near_copies, mark_leaks
from fedcausal_app.datasets.groups import Groups
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.records import Collection, Record, part_of
from fedcausal_app.datasets.splits.partitioner import Partitioner, check_enough
from fedcausal_app.datasets.splits.partitions import spread, stratified_sample
from fedcausal_app.datasets.types import Indices, Seen, SiteData
from fedcausal_app.errors import DataError, InputError, unknown
from fedcausal_app.settings.schema import DataSettings


class DomainData:
    """A collection as `FederatedData`, with sites made from its domains.

    With `official_tests`, a target is scored only on its test part, and the sources' test parts are
    not used. `is_whole` is false at a deployed site, where the other domains lie on other machines.
    """

    def __init__(
        self,
        collection: Collection,
        settings: DataSettings,
        official_tests: bool = False,
        is_whole: bool = True,
        reader: Reader | None = None,
    ) -> None:
        self._reader = reader or Reader.of(settings)
        self._collection, self._settings, self._is_whole = collection, settings, is_whole
        check_readable(settings.data, len(collection.records), collection.skipped, settings)
        domains = collection.by_domain()
        if settings.domains:
            domains = {name: domains[name] for name in _match("domain", settings.domains, domains)}
        parts = {d: {r.part for r in records if r.is_test} for d, records in domains.items()}
        test_only = [name for name, records in domains.items() if all(r.is_test for r in records)]
        # `--target Testing` names a part, which is tested in any case.
        is_part = any(parts.values()) and "test" not in map(part_of, domains)
        targets = [name for name in settings.target if not (is_part and part_of(name) == "test")]
        named = _match("target", targets, domains)
        held_out = [name for name in domains if name in named or name in test_only]
        sources = [name for name in domains if name not in held_out]
        if is_whole and not sources:
            raise InputError(
                "Every domain is a target, so none can train. Name fewer targets; "
                "'test-share' holds images out of a domain that trains."
            )

        self._records = {d: self._sample(d, domains[d], official_tests) for d in sources}
        for name in held_out:
            self._records[name] = domains[name]
            if official_tests and parts[name]:
                self._records[name] = [r for r in domains[name] if r.is_test]
            elif official_tests:
                collection.warnings.append(
                    f"{name!r} has no test part, so all of it is tested. Check that no source "
                    "was made from the same originals."
                )
        self._pools = {d: [r for r in self._records[d] if not r.is_test] for d in sources}
        self.sites_of = self._name_sites(sources) if sources else {}
        self._domain_of = {site: name for name, sites in self.sites_of.items() for site in sites}
        self.sources = list(self._domain_of)
        self._domain_of |= {name: name for name in held_out}
        for name in sources:
            given = [] if official_tests else sorted(parts[name])
            if given or settings.test_share:
                part = given[0] if given else "test"
                is_alone = is_whole and len(sources) == 1 and part not in domains
                self._domain_of[part if is_alone else f"{name}/{part}"] = name
        self.targets = sorted(self._domain_of.keys() - set(self.sources))
        self._decoded: dict[tuple[str, Preprocessing], DecodedDomain] = {}
        self._partitioner: Partitioner | None = None

    @cached_property
    def class_faults(self) -> list[DataError]:
        """What is wrong with the classes, as far as that shows before any image is read."""
        tested = {d: self._records[d] for d in sorted(self._domain_of[t] for t in self.targets)}
        if self._settings.is_multi_label:
            return [*finding_faults(self._pools)] if self._is_whole else []
        return [*class_faults(self._pools, tested, self._settings.classes)] if self._pools else []

    @property
    def images_per_class(self) -> float:
        """The mean size of a class, over all sources."""
        labels = [record.label for pool in self._pools.values() for record in pool]
        return len(labels) / len(set(map(name_key, labels)))

    def _sample(self, domain: str, records: list[Record], without_test: bool) -> list[Record]:
        """A source's records, with those outside its test part cut to `images-per-domain`."""
        tests = [] if without_test else [record for record in records if record.is_test]
        pool = [record for record in records if not record.is_test]
        if (count := self._settings.images_per_domain) and count < len(pool):
            labels = np.unique([name_key(r.label) for r in pool], return_inverse=True)[1]
            rng = derive_rng(self._settings.seed, domain, "sample")
            pool = [pool[position] for position in stratified_sample(labels, count, rng)]
        return pool + tests

    def _name_sites(self, domains: list[str]) -> dict[str, list[str]]:
        """The names of the training sites of each source domain."""
        settings = self._settings
        counts = list(settings.clients_per_domain)
        if len(counts) == 1:
            counts *= len(domains)
        elif not counts:
            counts = spread(settings.clients or len(domains), len(domains))
        if len(counts) != len(domains):
            raise InputError(
                f"'clients-per-domain' has {len(counts)} numbers for the source domains "
                f"{', '.join(domains)}. Give one number, or one for each."
            )
        if min(counts) == 0:
            raise InputError(
                f"{settings.clients} clients cannot hold {len(domains)} source domains. "
                f"Set 'clients' to {len(domains)} or more."
            )
        sites = {}
        for domain, count in zip(domains, counts, strict=True):
            check_enough(domain, len(self._pools[domain]), count)
            sites[domain] = [f"{domain}/{n}" for n in range(count)] if count > 1 else [domain]
        return sites

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        """One site's images. The first call decodes and partitions every source domain."""
        domain = self._domain_of[site]
        decoded = self._decode(domain, preprocessing)  # first, so processes decode side by side
        if self._partitioner is None:
            sources = {name: self._decode(name, preprocessing) for name in self.sites_of}
            self._partitioner = Partitioner(sources, self.sites_of, self._settings)
        if positions := self._partitioner.sites.get(site):
            splits = {name: decoded.images.take(rows) for name, rows in positions.items()}
            all_train = bool(self._settings.options_of("dp"))  # nothing is validated then
            seen = [
                self._seen(decoded, rows, all_train or name == "train")
                for name, rows in positions.items()
            ]
            data = SiteData(decoded.classes, splits, domain=domain, seen=tuple(seen))
        else:
            data = self._load_test(site, decoded, self._partitioner)
        if site == self.sites_of.get(domain, [domain])[0]:  # each file is reported once
            warnings, notes = decoded.warnings + data.warnings, decoded.notes + data.notes
            if domain in self.sites_of:
                notes = [*notes, *describe_near_copies(decoded, self._partitioner.copies[domain])]
            data = replace(data, skipped=decoded.skipped, warnings=warnings, notes=notes)
        if site == (self.sources or self.targets)[0]:
            whole = self._collection
            warnings = whole.warnings + data.warnings
            skipped, notes = data.skipped | whole.skipped, whole.notes + data.notes
            data = replace(data, skipped=skipped, warnings=warnings, notes=notes)
        faults = [*self.class_faults, *decoded.faults]
        differences = describe_differences(self._scales(preprocessing))
        if differences and self._settings.window == "auto":
            faults.append(DataError(differences))
        data = replace(data, features=decoded.features, case_depth=decoded.case_depth)
        return replace(data, scale=decoded.cached.scale, faults=tuple(faults))

    def _seen(self, decoded: DecodedDomain, positions: Indices, is_trained: bool) -> Seen:
        if decoded.images.cases is not None:
            files = [
                digest
                for case in decoded.images.cases[positions]
                for digest in case.content.split()
            ]
            return Seen(np.array(files, "S32"), is_trained, "", positions[:0])
        entry = decoded.cached.entry if self._settings.near_duplicates else ""
        return Seen(decoded.pictures[positions], is_trained, entry, decoded.images.rows[positions])

    def _decode(self, domain: str, preprocessing: Preprocessing) -> DecodedDomain:
        if (domain, preprocessing) not in self._decoded:
            reader = self._reader
            if domain not in self.sites_of:  # as the model will read them
                known = reader.known or distinct_scales(self._scales(preprocessing).values())
                measures = self._settings.window == "each"
                reader = replace(reader, known=known, measures=measures)
            records, has_groups = self._records[domain], self._settings.has_groups
            decoded = decode_domain(domain, records, preprocessing, reader, has_groups)
            check_readable(domain, len(decoded.records), decoded.skipped, self._settings)
            self._decoded[domain, preprocessing] = decoded
        return self._decoded[domain, preprocessing]

    def _scales(self, preprocessing: Preprocessing) -> dict[str, Scale]:
        """The scale of each source domain that has deep images."""
        scales = {name: self._decode(name, preprocessing).cached.scale for name in self.sites_of}
        return {name: scale for name, scale in scales.items() if scale}

    def _load_test(self, site: str, decoded: DecodedDomain, partitioner: Partitioner) -> SiteData:
        domain = self._domain_of[site]
        used: dict[str, list[int]] = {name: [] for name in partitioner.domains}
        for source, splits in partitioner.sites.items():
            used[self._domain_of[source]] += np.concatenate(list(splits.values())).tolist()
        tested = partitioner.tests.get(domain, np.arange(len(decoded.records)))
        domains = {**partitioner.domains, domain: decoded}
        patients = Groups((r for d in domains.values() for r in d.records), self._settings)
        images, leaked, warnings = mark_leaks(
            site, domains, used, (domain, tested), patients, self._settings
        )
        seen = (self._seen(decoded, leaked, True),) if len(leaked) else ()
        notes = patients.notes()
        return SiteData(decoded.classes, {site: images}, {}, domain, warnings, notes, seen=seen)


def _match(kind: str, wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """The wanted names as the data spells them, in the data's order."""
    by_key = {name_key(name): name for name in names}
    for name in wanted:
        if name_key(name) not in by_key:
            raise unknown(kind, name, by_key.values())
    return [name for key, name in by_key.items() if key in map(name_key, wanted)]
