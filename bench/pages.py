"""Putting measured tables into the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        shown = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
        return f"| {' | '.join(shown)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def rewrite(page: str, name: str, text: str) -> None:
    """Replace what stands between ``<!-- name -->`` and ``<!-- /name -->`` on a page."""
    path = DOCS / f"{page}.md"
    pattern = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    content, count = pattern.subn(lambda _: f"\n{text}\n\n", path.read_text())
    if count != 1:
        raise ValueError(f"{path} has no place for {name}")
    path.write_text(content)


def rewrite_table(
    page: str, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    rewrite(page, name, markdown_table(header, rows))
