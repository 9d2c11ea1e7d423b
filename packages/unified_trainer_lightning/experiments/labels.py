"""Users' names as labels in a plot, in whatever script they are written."""

from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_LONGEST = 24


class Labels:
    """Finds fonts for the names. A name that none can draw becomes a number, which a note explains."""

    def __init__(self, names: Mapping[str, Sequence[str]]) -> None:
        """`names` has a list for each kind of thing, such as "class"."""
        short = {kind: list(map(_shortened, own)) for kind, own in names.items()}
        self.families, lacking = _fonts_for({char for own in short.values() for char in "".join(own)})
        self.shown: dict[str, list[str]] = {}
        self.notes: list[str] = []
        for kind, own in short.items():
            unclear = [at for at, label in enumerate(own) if lacking & set(label) or own.count(label) > 1]
            self.shown[kind] = [
                f"{kind} {at + 1}" if at in unclear else label for at, label in enumerate(own)
            ]
            if unclear:
                key = ", ".join(f"{kind} {at + 1} is `{names[kind][at]}`" for at in unclear)
                needs_font = any(lacking & set(own[at]) for at in unclear)
                self.notes.append(f"In the plots, {key}." + " No installed font can draw them." * needs_font)


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST else name[: _LONGEST - 1] + "…"


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return the font families to try in turn, and the characters that none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    lacking = characters - _drawn(font_manager.findfont(font_manager.FontProperties()), characters)
    if not lacking:
        return families, lacking
    # Matplotlib lists the fonts once and for all, so it misses any that was installed later.
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        if _drawn(path, lacking):
            manager.addfont(path)
    for font in sorted(manager.ttflist, key=lambda font: (font.name, font.fname)):
        # "Last Resort" has a placeholder for every character.
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if lacking and is_plain and font.name not in families and (found := _drawn(font.fname, lacking)):
            families.append(font.name)
            lacking -= found
    return families, lacking


def _drawn(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return set()
    return {char for char in characters if font.scalable and font.get_char_index(ord(char))}
