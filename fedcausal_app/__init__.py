"""Train one image classifier across sites that keep their images, for a site that took no part.

Importing this package loads neither torch nor Ray.
"""

from fedcausal_app.api import compare, inspect, load, resume, run
from fedcausal_app.errors import InputError, RunError

__version__ = "0.0.1"
__all__ = ["InputError", "RunError", "__version__", "compare", "inspect", "load", "resume", "run"]
