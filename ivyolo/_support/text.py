"""Plain text for the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len

_MOST_NAMED = 10


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column flush left and the others flush right. Control characters are escaped."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        right = [gap + text for gap, text in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + gaps[0], *right]))
    return "\n".join(lines)


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(_cell, names[:_MOST_NAMED])) + more


def _cell(value: object) -> str:
    if value is None:
        return "-"
    text = f"{value:.2f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
