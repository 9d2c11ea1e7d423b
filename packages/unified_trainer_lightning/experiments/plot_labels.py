"""Users' names as labels in a plot, in whatever script they are written."""

from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_LONGEST = 24


class PlotLabels:
    """Finds fonts for the names. A name that none can draw becomes a number, which a note explains."""

    def __init__(self, names: Mapping[str, Sequence[str]]) -> None:
        """Prepare a list of names for each kind of thing, such as "class"."""
        self.shown = {kind: list(map(_shorten, names[kind])) for kind in names}
        characters = {char for labels in self.shown.values() for char in "".join(labels)}
        self.families, lacking = _find_fonts(characters)
        self.notes: list[str] = []
        for kind, labels in self.shown.items():
            undrawable = {index for index, label in enumerate(labels) if lacking & set(label)}
            ambiguous = {index for index, label in enumerate(labels) if labels.count(label) > 1}
            unclear = sorted(undrawable | ambiguous)
            for index in unclear:
                labels[index] = f"{kind} {index + 1}"
            if unclear:
                legend = ", ".join(f"{labels[index]} is `{names[kind][index]}`" for index in unclear)
                reason = " No installed font can draw them." if undrawable else ""
                self.notes.append(f"In the plots, {legend}.{reason}")


def _shorten(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST else name[: _LONGEST - 1] + "…"


def _find_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return the font families to try in turn, and the characters that none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    lacking = characters - _drawable(font_manager.findfont(font_manager.FontProperties()), characters)
    if not lacking:
        return families, lacking
    # Matplotlib lists the fonts once and for all, so it misses any that was installed later.
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        if _drawable(path, lacking):
            manager.addfont(path)
    for font in sorted(manager.ttflist, key=lambda font: (font.name, font.fname)):
        # "Last Resort" has a placeholder for every character.
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if lacking and is_plain and font.name not in families and (found := _drawable(font.fname, lacking)):
            families.append(font.name)
            lacking -= found
    return families, lacking


def _drawable(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return set()
    return {char for char in characters if font.scalable and font.get_char_index(ord(char))}
