"""Where release 0.1 had the classes that `fedcausal_app.load` gives."""

from fedcausal_app.inference.model import Model, Prediction

__all__ = ["Model", "Prediction"]
