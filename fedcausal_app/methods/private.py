"""Release 0.1's name for `local_state`."""

from fedcausal_app.methods.local_state import restore, stash

__all__ = ["restore", "stash"]
