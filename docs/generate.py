"""Rewrite the two lists of settings that derive from the code: `python docs/generate.py`.

They are the table at the end of docs/reference.md, and the run config in pyproject.toml.
"""

from pathlib import Path

from fedcausal_app.cli.catalogue import TOPICS

ROOT = Path(__file__).resolve().parent.parent


def replace_block(path: Path, header: str, lines: list[str]) -> None:
    """Replace the lines between `header` and the next empty line, or the end of the file."""
    before, rest = path.read_text(encoding="utf-8").split(f"{header}\n")
    _, _, after = rest.partition("\n\n")
    block = "\n".join([header, *lines, ""])
    path.write_text(before + block + (f"\n{after}" if after else ""), encoding="utf-8")


def is_in_manual(key: str) -> bool:
    """The baselines' coefficients are left to `fedcausal list settings`."""
    return key.rpartition(".")[0] in ("", "columns", "dp", "fedcausal", "feduni", "caufed-clip")


def main() -> None:
    """Write both lists."""
    keys, table = ["config", "set", "resume"], []
    for key, default, meaning in TOPICS["settings"]():
        keys.append(key)
        shown = f"`{default}`" if default else ""
        if is_in_manual(key):
            table.append(f"| `{key}` | {shown} | {meaning} |")
    replace_block(ROOT / "docs/reference.md", "| Key | Default | Meaning |\n|---|---|---|", table)
    declared = [f'{key} = ""' for key in keys]
    replace_block(ROOT / "pyproject.toml", "[tool.flwr.app.config]", declared)


if __name__ == "__main__":
    main()
