"""Fonts for the scripts that Matplotlib's own lacks, such as Chinese, so that a user's labels can be read."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from fontTools import subset
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_OWN = "DejaVu Sans"
_LAYOUT_TABLES = ("GSUB", "GPOS", "GDEF", "MATH", "kern")


def drawable(text: str) -> str:
    """Writes a character that no installed font has as its code, since one empty box looks like another."""
    return "".join(c if c.isascii() or _family_with(c) else f"<{ord(c):04X}>" for c in text)


def add_fallbacks(figure: Figure) -> None:
    """Lets each text fall back on the installed fonts that it needs."""
    for text in figure.findobj(Text):
        if hasattr(text, "set_fontfeatures"):  # From Matplotlib 3.11 on, one ligature embeds the font a second time.
            text.set_fontfeatures(("-liga",))
        if needed := [_family_with(c) for c in text.get_text() if not c.isascii()]:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *filter(None, needed)])))


@contextmanager
def outlines_only() -> Iterator[None]:
    """A PDF places each glyph itself, so its fonts need no layout tables. Subsetting those is half a figure's cost.

    Matplotlib has no option for that, so they join the tables that fontTools drops by default, if it still lists them.
    """
    dropped = getattr(subset.Options, "_drop_tables_default", [])
    before = list(dropped)
    dropped.extend(_LAYOUT_TABLES)
    try:
        yield
    finally:
        dropped[:] = before


@cache
def _family_with(character: str) -> str | None:
    regular = {font.name for font in font_manager.fontManager.ttflist if (font.weight, font.style) == (400, "normal")}
    for family in sorted(regular, key=lambda name: (name != _OWN, "Sans" not in name, name)):
        with suppress(OSError, RuntimeError, ValueError):
            file = font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
            font = font_manager.get_font(file)
            # Bitmap fonts cannot be drawn, and Last Resort has a placeholder for every character.
            if font.scalable and not family.startswith("Last Resort") and font.get_char_index(ord(character)):
                return family
    return None
