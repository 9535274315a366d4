"""All that depends on the kind of label: targets, loss, probabilities, decision and scores."""

from fedcausal_app.settings.listing import Listing
from fedcausal_app.tasks.multi_label import MultiLabel
from fedcausal_app.tasks.single_label import SingleLabel
from fedcausal_app.tasks.task import Problem, Task

__all__ = ["MultiLabel", "Problem", "SingleLabel", "Task", "task_of"]


def task_of(settings: Listing) -> SingleLabel | MultiLabel:
    """The task that the settings name or imply."""
    return (MultiLabel if settings.is_multi_label else SingleLabel)(has_cases=settings.has_cases)
