"""Bring what earlier releases stored of a run's or a comparison's results to today's form."""

from collections.abc import Mapping
from typing import Any


def migrate_result(result: dict[str, Any]) -> dict[str, Any]:
    """A `result.json` with the keys that it lacks, as they were for the release that wrote it."""
    sites = result["sites"]
    lacking: dict[str, Any] = {
        "tune": "head" if result["frozen"] else "all",
        "interventions": [],
        "average_views": 0,
        "decisions": [],
        "absent_targets": [],
        "undelivered": [],
        "forecast": None,
        "calibrated": None,
        "skipped": [],
        "secure_aggregation": False,
        "privacy": None,
        "trained_on": sorted({s["domain"] for s in sites.values() if s["role"] == "source"}),
        "declined": {},
    }
    sites = {n: {"notes": [], "scale": None, "window": ""} | site for n, site in sites.items()}
    return result | {key: lacking[key] for key in lacking if key not in result} | {"sites": sites}


def migrate_analysis(analysis: dict[str, Any], tests: Mapping[str, Any]) -> dict[str, Any]:
    """An `analysis.json` in which every group has `scored`: all of its images, and its errors.

    `tests` are those of the run's result. In release 0.1, only they count what a site hid.
    """
    migrated: dict[str, Any] = analysis | {"tests": {}}
    for name, group in analysis["tests"].items():
        count, accuracy = tests[name]["count"], tests[name]["accuracy"]
        migrated["tests"][name] = {"scored": [count, round(count * (1 - accuracy))]} | group
    if group := analysis["validation"]:
        count = sum(group["counts"])
        migrated["validation"] = {"scored": [count, count - sum(group["hits"])]} | group
    return migrated


def migrate_comparison(comparison: dict[str, Any]) -> dict[str, Any]:
    """A `comparison.json` whose tables have what release 0.1 did not store."""
    tables = []
    for table in comparison["tables"]:
        titles = [f"{table['title']}: {name}" for name in ("accuracy by test", "summary")]
        lacking = {"metric": "accuracy", "intervals": [], "gains": []}
        # It had both grids, or only the last.
        tables.append(lacking | {"grid_titles": titles[-len(table["grids"]) :]} | table)
    return comparison | {"tables": tables}
