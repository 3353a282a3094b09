"""From the classes that label files spell to positions in one list of names."""

from collections.abc import Iterable, Sequence

import numpy as np

from ivyolo.data.dataset import Skipped, class_key
from ivyolo.data.description import Conventions
from ivyolo.data.formats.annotation import Annotation, Kind, Rows
from ivyolo.errors import InputError

MOST_CLASSES = 10_000
_DROPPED, _REGION = -1, -2


def names_in(files: Iterable[Rows]) -> list[str]:
    """The classes of a data set that does not list them: its numbers, or its names in order."""
    spelt: dict[str | int, Rows] = {}
    for rows in files:
        spelt.update(dict.fromkeys(rows.classes, rows))
    if names := {
        class_key(n): n for n in sorted((n for n in spelt if isinstance(n, str)), reverse=True)
    }:
        return [names[key] for key in sorted(names)]
    last = max(map(int, spelt), default=0)
    if last >= MOST_CLASSES:
        rows = spelt[last]
        where = rows.where(rows.places[rows.classes.index(last)])
        raise InputError(f"{where}: class {last} is past the limit of {MOST_CLASSES} classes")
    return [str(number) for number in range(last + 1)]


class Classes:
    def __init__(self, names: Sequence[str], conventions: Conventions, names_from: str) -> None:
        self.names, self._conventions, self._names_from = list(names), conventions, names_from
        self._positions = {class_key(name): position for position, name in enumerate(names)}
        self._known: dict[str | int, int] = {number: number for number in range(len(names))}

    def position(self, spelt: str | int) -> int | None:
        """Negative for a class that is dropped or marks a region; None for an unknown one."""
        if spelt not in self._known and isinstance(spelt, str):
            rules, key = self._conventions, class_key(spelt)
            position = self._positions.get(key, self._positions.get(rules.aliases.get(key, key)))
            if position is None and key in rules.regions:
                position = _REGION
            if position is None and (key in rules.dropped or rules.drop_unknown):
                position = _DROPPED
            if position is not None:
                self._known[spelt] = position
        return self._known.get(spelt)

    def apply(self, rows: Rows, skipped: list[Skipped]) -> tuple[Annotation, np.ndarray]:
        """A file's annotation and its labels. What is left out is added to ``skipped``."""
        positions = list(map(self.position, rows.classes))
        if None in positions:
            row = positions.index(None)
            raise InputError(
                f"{rows.where(rows.places[row])}: class {rows.classes[row]} is not among the"
                f" {len(self.names)} names in {self._names_from} ({', '.join(self.names[:20])})"
            )
        table = np.array(rows.values, dtype=np.float64).reshape(-1, 11)
        labels = np.array(positions, dtype=np.int64)
        skipped += [Skipped("label with no box", rows.where(place)) for place in rows.boxless]
        if _DROPPED in positions or _REGION in positions:
            for row in np.flatnonzero(labels == _DROPPED).tolist():
                detail = f"{rows.where(rows.places[row])}: {rows.classes[row]}"
                skipped.append(Skipped("label of an unused class", detail))
            table[labels == _REGION, 8] = Kind.REGION
            table, labels = table[labels != _DROPPED], labels[labels != _DROPPED].clip(0)
        return Annotation(table, rows.relative, rows.rotated, rows.size, rows.image_id), labels
