"""Train one image classifier across sites that keep their images, for a site that took no part.

Importing this package loads neither torch nor Ray.
"""

from fedcausal_app.api import compare, export, inspect, load, resume, run, status, write_report
from fedcausal_app.compatibility import VERSION
from fedcausal_app.errors import InputError, RunError

__version__ = VERSION
__all__ = [
    "InputError",
    "RunError",
    "__version__",
    "compare",
    "export",
    "inspect",
    "load",
    "resume",
    "run",
    "status",
    "write_report",
]
