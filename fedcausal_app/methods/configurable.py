"""What methods and server rules share: a name, and settings of their own under that name."""

from collections.abc import Callable
from inspect import get_annotations
from typing import ClassVar, ParamSpec, TypeVar

from fedcausal_app.errors import RunError
from fedcausal_app.settings import Options, Settings

P = ParamSpec("P")
T = TypeVar("T")


class Configurable:
    """Validates the settings `NAME.KEY`, and keeps them as `self.options`.

    A subclass names their class as `options_type`, or in an annotation: `options: MyOptions`.
    """

    name: ClassVar[str]
    options_type: ClassVar[type[Options]] = Options

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        annotated = get_annotations(cls).get("options")
        if isinstance(annotated, type) and "options_type" not in vars(cls):
            cls.options_type = annotated

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.options = self.options_type.parse(settings.options_of(self.name), f"{self.name}.")


def call_hook(hook: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a hook that must return something, and name it if it does not."""
    if (result := hook(*args, **kwargs)) is None:
        raise RunError(f"The hook {hook.__qualname__} returned nothing. End it with `return`.")
    return result
