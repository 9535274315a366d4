"""Train one image classifier across sites that keep their images, for a site that took no part.

Importing this package loads neither torch nor Ray.
"""

import os
import sys

from fedcausal_app.api import (
    calibrate,
    compare,
    evaluate,
    export,
    inspect,
    label,
    load,
    monitor,
    resume,
    run,
    serve,
    status,
    update,
    write_report,
)
from fedcausal_app.common.startup import spare_the_collector
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.version import VERSION

# Or PyTorch sends some products on a GPU to Triton, which needs a C compiler and Python's headers.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

if any(word.startswith(__name__) for word in sys.orig_argv[1:4]):  # python -m, of our own modules
    spare_the_collector()

__version__ = VERSION
__all__ = [
    "InputError",
    "RunError",
    "__version__",
    "calibrate",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "label",
    "load",
    "monitor",
    "resume",
    "run",
    "serve",
    "status",
    "update",
    "write_report",
]
