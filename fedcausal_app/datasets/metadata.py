"""A folder that holds its own label files, as Hugging Face and Roboflow lay one out."""

from contextlib import suppress
from pathlib import Path

from fedcausal_app.common.names import name_key, with_example
from fedcausal_app.datasets.folders import arrange
from fedcausal_app.datasets.labels.columns import NotUnderstoodError
from fedcausal_app.datasets.manifest import read_manifest
from fedcausal_app.datasets.records import Collection, Record, part_of
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

METADATA_NAMES = {"metadata.csv", "metadata.jsonl", "_classes.csv"}


def read_metadata(
    root: Path, tables: list[Path], images: list[Path], settings: DataSettings, warnings: list[str]
) -> Collection | None:
    """The images that the tables label. `None`, with a warning, if they hold no labels.

    The folder that a table lies in gives the split or the site, unless a column does.
    """
    whole = Collection([])
    for table in tables:
        if twins := [other for other in tables if other.parent == table.parent and other != table]:
            raise InputError(f"Both {table} and {twins[0].name} could hold the labels. Give one.")
        try:
            one = read_manifest(table, settings)
        except NotUnderstoodError as error:
            if settings.columns.label or settings.columns.path:
                raise
            text = f"The folders' names are taken as the labels, since {table.name} gives none."
            warnings.append(with_example(text, str(error)))
            return None
        folders = table.parent.relative_to(root).parts
        part = next(filter(part_of, folders), "")
        site = next((name for name in folders if not part_of(name)), root.name)
        for record in one.records:
            domain = record.domain if "site" in one.columns else site
            whole.records.append(record._replace(domain=domain, part=record.part or part))
        whole.skipped |= one.skipped
        whole.ignored |= one.ignored
        whole.columns |= one.columns
        whole.warnings += [text for text in one.warnings if text not in whole.warnings]
        whole.notes += [text for text in one.notes if text not in whole.notes]
    whole.notes.insert(0, f"The labels are read from {tables[0]}, not from the folders' names.")
    listed = {str(record.image) for record in whole.records} | {*whole.skipped, *whole.ignored}
    if unlisted := [str(image) for image in images if str(image) not in listed]:
        whole.ignored |= dict.fromkeys(unlisted, f"not in {tables[0].name}")
        text = (
            f"{len(unlisted):,} image(s) are not in {tables[0].name}, and are left out. To take "
            "the folders' names as the labels, set 'layout'."
        )
        whole.warnings.append(with_example(text, unlisted[0]))
    whole.records = _with_places(whole, root, images)
    return whole


def _with_places(whole: Collection, root: Path, images: list[Path]) -> list[Record]:
    """Where the folders' names agree with every label, they also give the site and the split."""
    with suppress(InputError):
        placed = {str(record.image): record for record in arrange(root, images).records}
        pairs = [(record, placed.get(str(record.image))) for record in whole.records]
        if all(other and name_key(other.label) == name_key(one.label) for one, other in pairs):
            return [
                one._replace(
                    domain=one.domain if "site" in whole.columns else other.domain,
                    part=one.part or other.part,
                )
                for one, other in pairs
                if other
            ]
    return whole.records
