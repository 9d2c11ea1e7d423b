"""Turns a sample's tokens into text as they come, and finds where it ends."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Ending(NamedTuple):
    """What ends a sample. None of it is a part of the text."""

    ids: Collection[int] = ()
    strings: Sequence[str] = ()
    end_of_turn: str = ""
    """The text that ends a reply in a chat template. The white space before it goes too."""
    lead: str = ""
    """The space with which a reply begins in a chat template. It is no part of the text either."""


class TextStream:
    """The text of one sample. A character may span several tokens, and so may a stop string."""

    def __init__(self, ending: Ending) -> None:
        self._ending = ending
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held, self._lead = "", ending.lead
        self.has_stopped = False

    def add(self, piece: bytes, *, is_last: bool = False) -> str:
        """Return the text that is now certain. What may be the start of a stop string is held back."""
        text = self._held + self._decoder.decode(piece, is_last)
        if text:
            text, self._lead = text.removeprefix(self._lead), ""
        end_of_turn = self._ending.end_of_turn
        befores = [text[:at] for stop in self._ending.strings if (at := text.find(stop)) >= 0]
        if end_of_turn and end_of_turn in text:
            befores.append(text.partition(end_of_turn)[0].rstrip())
        if befores:
            self.has_stopped = True
            return min(befores, key=len)
        certain = len(text) if is_last else self._certain_length(text)
        self._held = text[certain:]
        return text[:certain]

    def _certain_length(self, text: str) -> int:
        lengths = [len(text), *(_before_start_of(stop, text) for stop in self._ending.strings)]
        if end_of_turn := self._ending.end_of_turn:
            lengths.append(len(text[: _before_start_of(end_of_turn, text)].rstrip()))
        return min(lengths)


def _before_start_of(stop: str, text: str) -> int:
    """Return the length of a text without its longest end that `stop` starts with."""
    places = range(max(0, len(text) - len(stop)), len(text) + 1)
    return next(at for at in places if stop.startswith(text[at:]))
