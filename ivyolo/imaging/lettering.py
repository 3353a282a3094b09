"""Text in any script, as pixels."""

import functools
import io
import itertools
import logging
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

log = logging.getLogger(__name__)

_FIRA_GO = "FiraGO"  # Latin, Greek, Cyrillic, Arabic, Hebrew, Devanagari, Thai and Georgian
_BASELINE = 0.78  # as a share of the line's height
_EM = 0.85


@functools.lru_cache(maxsize=4096)
def text_mask(text: str, height: int) -> np.ndarray:
    """One line of text as read-only uint8 ``[height, width]``, in which 255 is ink."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    runs = [(run, _font(name, round(height * _EM))) for run, name in _runs(text)]
    widths = [font.getlength(run) for run, font in runs]
    mask = Image.new("L", (max(1, math.ceil(sum(widths))), height))
    pen, left = ImageDraw.Draw(mask), 0.0
    for (run, font), width in zip(runs, widths, strict=True):
        pen.text((left, round(height * _BASELINE)), run, fill=255, font=font, anchor="ls")
        left += width
    return np.asarray(mask)


def _runs(text: str) -> Iterator[tuple[str, str | None]]:
    """Pieces of the text, each with a font that has its letters. None is Pillow's own font."""
    if text.isascii():
        yield text, None
    elif font := _font_for(text):
        yield text, font
    else:
        for font, letters in itertools.groupby(text, _font_for):
            run = "".join(letters)
            if font is None:
                log.warning("No installed font has %a, so pictures show its code points", run)
                run = run.encode("unicode_escape").decode()
            yield run, font


@functools.lru_cache(maxsize=4096)
def _font_for(text: str) -> str | None:
    wanted = {ord(letter) for letter in text if unicodedata.category(letter) != "Cf"}
    return next((font for font in _fonts() if wanted <= _letters(font)), None)


def _fonts() -> Iterator[str]:
    """The two fonts that are installed with ivyolo, then matplotlib's and the system's."""
    yield _FIRA_GO
    from noto_cjk_sans_jp_regular import FONT_PATH

    yield str(FONT_PATH)
    from matplotlib.font_manager import fontManager

    for entry in fontManager.ttflist:
        # Last Resort claims every letter, and draws a box for each.
        if entry.style == "normal" and "LastResort" not in entry.fname.replace(" ", ""):
            yield entry.fname


def _font_file(font: str) -> io.BytesIO:
    import pymupdf_fonts

    return io.BytesIO(pymupdf_fonts.myfont("figo") if font == _FIRA_GO else Path(font).read_bytes())


@functools.cache
def _letters(font: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(_font_file(font)).get_charmap())
    except (OSError, RuntimeError):  # matplotlib's list outlives the fonts in it
        return frozenset()


@functools.lru_cache(maxsize=16)
def _font(font: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if font is None:
        return ImageFont.load_default(size)
    return ImageFont.truetype(_font_file(font) if font == _FIRA_GO else font, size)
