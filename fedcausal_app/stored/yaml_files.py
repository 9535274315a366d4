"""Read YAML as people write it, and write it plainly."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import FORMAT, atomic, check_format, decode_text


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves it to the schema to say what a scalar means.

    YAML 1.1 would read a domain called `no` as false, `007` as 7 and `1e-4` as text.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _plain_spaces(text: str) -> str:
    """Turn indenting tabs and pasted no-break spaces into spaces, since YAML takes neither."""
    return re.sub(r"(?m)^[ \t\xa0]+|(?<=:)\xa0", lambda gap: " " * len(gap[0].expandtabs()), text)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping. Every scalar stays text, except that an empty value is `None`."""
    return read_versioned_yaml(path, FORMAT)[0]


def read_versioned_yaml(path: Path, latest: int) -> tuple[dict[str, Any], int]:
    """`read_yaml`, and the file's format: at most `latest`, which one without a number has."""
    try:
        content = yaml.load(_plain_spaces(decode_text(path.read_bytes())), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: {error.problem}. Write one `key: value` a line, indented with spaces."
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{path} is not a text file. Save it as YAML in UTF-8.") from None
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{path} is not plain YAML. Write one `key: value` a line.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings. Write one `key: value` a line.")
    version = content.pop("format", latest)
    check_format(version, path, latest)
    return content, int(version)


def write_yaml(path: Path, content: dict[str, Any]) -> None:
    """Write settings, as a file that holds nothing else."""
    with atomic(path) as scratch:
        text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        scratch.write_text(text, encoding="utf-8")
