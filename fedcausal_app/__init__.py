"""Train one image classifier across sites that keep their images, for a site that took no part.

Importing this package loads neither torch nor Ray.
"""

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
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.version import VERSION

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
