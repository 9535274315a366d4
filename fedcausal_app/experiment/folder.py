"""Where release 0.1 had the class that `fedcausal_app.run` gives."""

from fedcausal_app.run_folder import Run

__all__ = ["Run"]
