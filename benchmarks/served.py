"""Run `fedcausal serve` in a process of its own, for tests and benchmarks."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(*arguments: str, cwd: Path | None = None) -> Iterator[str]:
    """Yield the server's `host:port`. Raises if it does not start, or has had an error."""
    command = [str(Path(sys.executable).with_name("fedcausal")), *arguments]
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            said = ""
            while not (found := re.search(r"http://(127\.0\.0\.1:\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield found[1]
        finally:
            process.terminate()
        errors = process.communicate(timeout=30)[1]
        assert "Traceback" not in errors, errors
