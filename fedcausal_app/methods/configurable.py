"""What methods and server rules share: a name, and settings of their own under that name."""

from inspect import get_annotations
from typing import ClassVar

from fedcausal_app.settings import Options, Settings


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
