"""The setting `layout`, which names the levels of a folder."""

import re

ANY = "*"
_LEVELS = {
    **dict.fromkeys(("site", "domain", "hospital"), "site"),
    **dict.fromkeys(("class", "label"), "class"),
    **dict.fromkeys(("group", "patient"), "group"),
    **dict.fromkeys((ANY, "-", "_", "any", "ignore"), ANY),
    "split": "split",
    "case": "case",
}


def checked_layout(text: str) -> str:
    """The layout in its usual words. Levels below the last named one need no mention."""
    words = [word.strip(" <>{}").lower() for word in re.split(r"[/\\,]", text.strip("/ "))]
    if words[-1] in ("image", "file"):
        words.pop()
    if strays := [word for word in words if word not in _LEVELS]:
        raise ValueError(
            f"{strays[0]!r} is no level. Join site, class, split, group, case and * (any) with /"
        )
    levels = [_LEVELS[word] for word in words]
    named = [level for level in levels if level != ANY]
    if not {"class", "case"} & {*named} or len(set(named)) < len(named):
        raise ValueError("it needs the level 'class', and each level once, as in site/class/group")
    return "/".join(levels).rstrip(f"/{ANY}")
