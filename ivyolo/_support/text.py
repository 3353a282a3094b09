"""Plain tables for the terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column flush left and the others flush right. Control characters are escaped."""

    def cell(value: object) -> str:
        text = f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
        return text if text.isprintable() else repr(text)

    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )
