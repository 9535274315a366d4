"""The releases whose behaviour a run can keep, through its setting `compatibility`."""

from typing import Final, Literal

VERSION: Final = "0.2.0"  # of this package

Release = Literal["0.1", "0.2"]
LATEST: Final = "0.2"
FIRST: Final = "0.1"  # what a stored file means if it names no release
