"""From the classes that label files spell to positions in one list of names."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ivyolo.data.dataset import class_key
from ivyolo.data.description import Conventions
from ivyolo.data.folders import read_lines
from ivyolo.data.formats.annotation import Rows
from ivyolo.errors import InputError

MOST_CLASSES = 10_000
DROPPED, IGNORED = -1, -2  # in place of a position


def names_in(files: Iterable[Rows]) -> list[str]:
    """The classes of a data set that does not list them: its numbers, or its names in order."""
    first_use: dict[str | int, Rows] = {}
    for rows in files:
        for name in set(rows.classes).difference(first_use):
            first_use[name] = rows
    spellings = sorted((name for name in first_use if isinstance(name, str)), reverse=True)
    numbered = [rows for name, rows in first_use.items() if isinstance(name, int)]
    if spellings and numbered:
        raise InputError(
            f"{numbered[0].path} numbers its classes, but {first_use[spellings[0]].path} names"
            " them. Give their order as `names` in a YAML file"
        )
    if names := {class_key(name): name for name in spellings}:
        return [names[key] for key in sorted(names)]
    last = max(map(int, first_use), default=0)
    if last >= MOST_CLASSES:
        rows = first_use[last]
        where = rows.where(rows.places[rows.classes.index(last)])
        raise InputError(f"{where}: class {last} is past the limit of {MOST_CLASSES} classes")
    return [str(number) for number in range(last + 1)]


def check_names(names: Sequence[str], subject: object) -> list[str]:
    """Return a list of classes if each is there once."""
    seen: set[str] = set()
    for name in names:
        if class_key(name) in seen:
            raise InputError(f"{subject}: names has the class {name} twice")
        seen.add(class_key(name))
    if len(names) > MOST_CLASSES:
        raise InputError(f"{subject}: more than the limit of {MOST_CLASSES} classes")
    return list(names)


def read_class_list(path: Path) -> list[str]:
    """A file such as ``classes.txt``, with a class on each line."""
    lines = read_lines(path)
    for number, line in lines:
        if line.startswith("# "):
            raise InputError(
                f"{path}, line {number}: could be a comment or a class, and the numbers of the"
                " classes depend on it. Remove the line, or list the classes as `names` in YAML"
            )
    return check_names([line for _, line in lines], path)


class Classes:
    """The classes that are learned and scored: the listed ones, less those merged or left out."""

    def __init__(self, listed: Sequence[str], conventions: Conventions, names_from: str) -> None:
        self._listed, self._names_from = listed, names_from
        self._drop_unknown = conventions.drop_unknown
        self._aliases = {class_key(name): other for name, other in conventions.aliases.items()}
        self._positions = dict.fromkeys(map(class_key, conventions.drop), DROPPED)
        self._positions |= dict.fromkeys(map(class_key, conventions.ignore), IGNORED)
        self.names: list[str] = []
        for name in map(self._merged, listed):
            if self._positions.setdefault(class_key(name), len(self.names)) == len(self.names):
                self.names.append(name)
        if not self.names:
            raise InputError(f"{names_from}: every class is ignored or dropped")
        self._by_spelling: dict[str | int, int] = {
            number: self._positions[class_key(self._merged(name))]
            for number, name in enumerate(listed)
        }

    @property
    def aliases(self) -> dict[str, str]:
        """Each merged class and the one that it became, as ``class_key``s."""
        return {key: class_key(name) for key, name in self._aliases.items()}

    def _merged(self, name: str) -> str:
        return self._aliases.get(class_key(name), name)

    def position(self, spelling: str | int) -> int | None:
        """A position in ``names``, DROPPED or IGNORED; None for a class that is unknown."""
        position = self._by_spelling.get(spelling)
        if position is None and isinstance(spelling, str):
            position = self._positions.get(class_key(self._merged(spelling)))
        if position is None and self._drop_unknown:
            position = DROPPED
        if position is not None:
            self._by_spelling[spelling] = position
        return position

    def positions(self, rows: Rows) -> list[int]:
        """The ``position`` of each of a file's labels. An unknown class is an error."""
        for spelling in rows.classes:
            if spelling not in self._by_spelling and self.position(spelling) is None:
                place = rows.places[rows.classes.index(spelling)]
                raise InputError(
                    f"{rows.where(place)}: class {spelling} is not among the {len(self._listed)}"
                    f" names in {self._names_from} ({', '.join(self._listed[:20])})"
                )
        return [self._by_spelling[spelling] for spelling in rows.classes]
