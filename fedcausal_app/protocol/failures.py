"""A site's exception as a Flower `Error`, and back."""

import logging
import os
import re
import traceback

from flwr.app import Error

from fedcausal_app.errors import (
    DataError,
    DeclinedError,
    InputError,
    RefusalError,
    RunError,
    one_line,
)

# Flower's own codes are below 100.
BAD_INPUT, SITE_FAILED, MACHINE_FAILED = 110, 111, 112
DECLINED, AWAITS_APPROVAL = 113, 114
# As torch and NVIDIA's libraries word them.
_NO_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory|ALLOC\w*_FAILED")
_GPU_FAULT = re.compile(r"AcceleratorError|CUDA error|cuDNN error|CU[A-Z]+_STATUS_")


def pack_error(error: Exception) -> Error:
    """Its code tells bad input from a fault of the site's work and from one of its machine."""
    if isinstance(error, InputError):
        return Error(DECLINED if isinstance(error, DeclinedError) else BAD_INPUT, str(error))
    summary = one_line(error)
    is_memory = _is_out_of_memory(error)
    if is_memory:
        summary = "it ran out of memory. Set a lower 'micro-batch'."
    is_system = isinstance(error, OSError) and error.errno is not None
    is_machine = is_memory or is_system or bool(_GPU_FAULT.search(summary))
    reason = "\n".join([summary, *traceback.format_exception(error)])
    return Error(MACHINE_FAILED if is_machine else SITE_FAILED, reason)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(one_line(error)))


def redacted_error(error: Exception) -> Error:
    """Log the error at a site, and give the server only its kind. Its text may name a patient."""
    packed = pack_error(error)
    logging.getLogger("flwr").error("%s", packed.reason)
    if isinstance(error, RefusalError):
        return packed
    if isinstance(error, DataError):
        return Error(packed.code, f"{error.summary} Its log has the details.")
    if isinstance(error, InputError):
        text = "Its data or profile has a fault: see its log, or run `fedcausal doctor` there."
        return Error(packed.code, text)
    kind = type(error).__name__
    if isinstance(error, OSError) and error.errno:
        kind = os.strerror(error.errno)
    elif _is_out_of_memory(error):
        kind = "it ran out of memory. Set a lower 'micro-batch' in its profile"
    return Error(packed.code, f"{kind}. Its own log has the details.")


def unpack_error(error: Error, sender: str) -> Exception:
    """The exception to raise at the server. `sender` starts its message."""
    summary, _, details = (error.reason or "no reason given").partition("\n")
    if error.code in (BAD_INPUT, DECLINED):
        return InputError(summary)
    return RunError(f"{sender} failed: {summary}", details)
