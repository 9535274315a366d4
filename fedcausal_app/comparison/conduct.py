"""Where release 0.1 had the class that `fedcausal_app.compare` gives."""

from fedcausal_app.comparison.running import Comparison

__all__ = ["Comparison"]
