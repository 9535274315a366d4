"""The types of the settings' values, each with the spellings that it accepts."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field

from fedcausal_app.common.names import spellings


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    """Whether the value is a list, a tuple, a range or a NumPy array."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def split_commas(value: object) -> tuple[str, ...]:
    """The names in a text or a list, split at commas, since Flower's run config has no lists."""
    items = value if is_list(value) else [value]
    names = [name.strip() for item in items for name in str(item).split(",")]
    return tuple(name for name in names if name)


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _known_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError("it must be 'auto', 'cpu', 'mps', 'cuda' or 'cuda:N'")
    return name


def _split_text(value: object) -> tuple[str, ...]:
    """Only a text is split at commas, so that an item of a list may hold one."""
    return tuple(map(str, value)) if is_list(value) else split_commas(value)


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if is_list(value) else value


def _checked_window(text: str) -> str:
    if text in ("auto", "each"):
        return text
    with suppress(ValueError):
        low, high = map(float, text.split(","))
        if -1e30 < low < high < 1e30:
            return f"{low:.10g},{high:.10g}"
    raise ValueError("it must be 'auto', 'each', or LOW,HIGH with LOW below HIGH, as in -160,240")


def _checked_classes(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(spelt := spellings(names)) == 1:
        raise ValueError("it needs two or more names, as in benign,malignant")
    return tuple(spelt.values())


def _auto_as_unset(value: object) -> object:
    return None if value == "auto" else value


def _one_place_for_the_class(template: str) -> str:
    if template.count("{}") != 1:
        raise ValueError("it needs one {} where the class goes, as in 'a photo of a {}.'")
    return template


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas), AfterValidator(_distinct)]
Classes = Annotated[tuple[str, ...], BeforeValidator(_split_text), AfterValidator(_checked_classes)]
Counts = Annotated[tuple[Annotated[int, Field(ge=1)], ...], BeforeValidator(split_commas)]
Chances = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1)], ...],
    BeforeValidator(split_commas),
    Field(min_length=1),
]
Device = Annotated[str, AfterValidator(_known_device)]
FitChoice = Literal["auto", "crop", "squeeze", "pad"]
WindowChoice = Annotated[str, BeforeValidator(_joined), AfterValidator(_checked_window)]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Texts = Annotated[tuple[str, ...], BeforeValidator(_split_text)]
JoinedText = Annotated[str | None, BeforeValidator(_joined)]
Prompt = Annotated[str, AfterValidator(_one_place_for_the_class)]
AutoSwitch = Annotated[bool | None, BeforeValidator(_auto_as_unset)]
