"""The errors that users see, `InputError` and `RunError`, and helpers that word them."""

import difflib
import errno
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """Bad input or settings. The message is one line that names the cause and the fix."""


class DamagedFileError(InputError):
    """A stored file is not as it was written."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class DataError(InputError):
    """A fault in a site's data. Its message may name files and labels, and `summary` names none."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary


class RefusalError(InputError):
    """A site refuses a request. The message names no file, so the server may see it."""


class DeclinedError(RefusalError):
    """A site's terms rule out this run. That is no fault, and the run goes on without it."""


class RunError(RuntimeError):
    """A run failed. `details` holds the traceback of the process in which it happened."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that `name` most likely misspells or abbreviates, if there is one."""
    folded = name.casefold()
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    matches = difflib.get_close_matches(folded, by_folded, n=1)
    matches += [candidate for candidate in by_folded if folded in re.split(r"[\W_]", candidate)]
    return by_folded[matches[0]] if matches else None


def unknown(kind: str, name: str, valid: Iterable[str], hint: str = "") -> InputError:
    """The error for a name that is not among the valid ones. `hint` replaces their list."""
    choices = list(valid)
    guess = nearest(name, choices)
    suggestion = f" Did you mean {guess!r}?" if guess else ""
    hint = hint or f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}.{suggestion} {hint}")


def one_line(error: BaseException) -> str:
    """An error's type and text on one line, to quote inside a message."""
    return " ".join(f"{type(error).__name__}: {error}".split())


@contextmanager
def as_input_error(message: Callable[[str], str]) -> Iterator[None]:
    """Turn any other error into an `InputError`, whose text `message` makes from its `one_line`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # parsers, hubs and model libraries raise nearly anything
        raise InputError(message(one_line(error))) from error


def describe_os_error(error: OSError) -> str:
    """What the operating system refused, and what to do about it."""
    subject = f"Cannot use {error.filename}" if error.filename else "Cannot go on"
    fix = "Check the path." if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some space on that disk. `fedcausal cache` shows what the cache takes."
    return f"{subject}: {error.strerror or error}. {fix}".rstrip()


def import_named(kind: str, name: str, path: str | None = None) -> Any:
    """Import the object `package.module:name`, also from the working folder.

    With `path`, that is imported instead, and the working folder is not searched. `kind` and `name`
    then only word the error.
    """
    is_loaded = name.partition(":")[0] in sys.modules
    if path is None and not is_loaded and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that no file there can hide an installed package
    try:
        return pkgutil.resolve_name(path or name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        fix = "Work in its folder, install its package, or add its folder to PYTHONPATH."
        if name.partition(":")[0] in sys.modules:
            fix = "Check the name after the colon."
        if name.startswith("__main__:"):
            fix = "Only the script that defines it can. For any other, name it as FILE:NAME."
        raise InputError(f"Cannot load the {kind} {name!r} ({one_line(error)}). {fix}") from error


def as_run_error(error: Exception) -> RunError:
    """Wrap any exception in a `RunError` that keeps its traceback."""
    if isinstance(error, RunError):
        return error
    summary = one_line(error)
    if isinstance(error, OSError) and error.errno:
        summary = describe_os_error(error)
    return RunError(summary, "".join(traceback.format_exception(error)))
