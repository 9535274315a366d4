"""How users name the families of interventions, and the aspects of an image that they touch."""

from collections.abc import Iterable

from fedcausal_app.errors import nearest

# family: its aspect, which `preserve` can name. `models/interventions.py` has what each one does.
ASPECTS = {
    "mirror": "orientation",
    "rotation": "orientation",
    "zoom": "size",
    "stain": "colour",
    "blur": "texture",
    "noise": "texture",
    "gamma": "brightness",
    "borders": "edges",
    "marks": "edges",
    "compression": "texture",
}
NONE = "none"
RECOLOUR = "recolour"  # FedUni's generator, in place of the families


def read_strengths(names: Iterable[str]) -> dict[str, float]:
    """Each family's strength, from names such as `stain` and `zoom:0.5`."""
    given: dict[str, float] = {}
    for text in names:
        family, has_strength, number = (part.strip() for part in text.partition(":"))
        _check(family, [*ASPECTS, NONE, RECOLOUR])
        strength = float(number) if number.replace(".", "", 1).isdecimal() else 0
        if family not in ASPECTS or family in given:
            raise ValueError(f"{family} must stand {'once' if family in given else 'alone'}")
        if has_strength and not 0 < strength <= 1:
            raise ValueError(f"the strength of {family} must be above 0, and at most 1")
        given[family] = strength or 1.0
    return {family: given[family] for family in ASPECTS if family in given}


def write_strengths(strengths: dict[str, float]) -> tuple[str, ...]:
    """Undo `read_strengths`."""
    names = (
        name if strength == 1 else f"{name}:{strength:g}" for name, strength in strengths.items()
    )
    return tuple(names) or (NONE,)


def checked_interventions(names: tuple[str, ...]) -> tuple[str, ...]:
    """The value of the setting `interventions`, in one spelling. `auto` is the same as unset."""
    if names in ((), ("auto",)):
        return ()
    return names if names in ((NONE,), (RECOLOUR,)) else write_strengths(read_strengths(names))


def checked_preserve(names: tuple[str, ...]) -> tuple[str, ...]:
    """The value of the setting `preserve`: aspects, or single families."""
    names = tuple("colour" if name == "color" else name for name in names)
    for name in names:
        _check(name, [*dict.fromkeys(ASPECTS.values()), *ASPECTS])
    return names


def _check(name: str, valid: list[str]) -> None:
    if name not in valid:
        guess = f" (did you mean {close!r}?)" if (close := nearest(name, valid)) else ""
        raise ValueError(f"{name!r}{guess} is none of {', '.join(valid)}")
