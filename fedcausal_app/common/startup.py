"""Make a process of our own start and end sooner. Libraries' callers never get this."""

import atexit
import gc
import sys
from functools import cache

_WHILE_IMPORTING = 50_000, 1_000, 1_000


@cache
def spare_the_collector() -> None:
    """Collect garbage rarely while modules are imported, and not at all at the exit.

    PyTorch and its peers make a million objects that all stay. Scanning them again and again took
    a quarter of a short command's time.
    """
    usual, modules = gc.get_threshold(), 0

    def adjust(phase: str, _: object) -> None:
        nonlocal modules
        if phase == "stop":
            gc.set_threshold(*(_WHILE_IMPORTING if len(sys.modules) > modules else usual))
            modules = len(sys.modules)

    gc.callbacks.append(adjust)
    atexit.register(gc.freeze)
