"""Holding out frames where a data set has no validation split.

Neighbouring frames of a video are nearly one picture, so a random split would inflate every score.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

FEWEST_TO_SPLIT = 10
_HELD_OUT_OF = 5  # one in this many
_LONGEST_BLOCK = 100


def hold_out(names: Sequence[str]) -> tuple[list[bool], str]:
    """Which of the frames, given in order, are for validation, and how they were chosen.

    Whole sequences are held out where names show them and they come to about a fifth. A sequence
    is what precedes a name's last number. Otherwise every fifth block of neighbours is.
    """
    sequences = [re.sub(r"[0-9]+[^0-9/]*$", "", name.casefold()) for name in names]
    lengths = Counter(sequences)
    if 2 <= len(lengths) <= len(names) / 2:
        chosen = _every_fifth_sequence(lengths)
        wanted = len(names) / _HELD_OUT_OF
        if wanted / 2 <= sum(lengths[sequence] for sequence in chosen) <= wanted * 2.5:
            return [s in chosen for s in sequences], f"{len(chosen)} of {len(lengths)} sequences"
    block = max(1, min(_LONGEST_BLOCK, len(names) // _HELD_OUT_OF))
    held = [index // block % _HELD_OUT_OF == _HELD_OUT_OF - 1 for index in range(len(names))]
    return held, f"every fifth block of {block} neighbouring frames"


def _every_fifth_sequence(lengths: Mapping[str, int]) -> set[str]:
    """Take a sequence whenever that brings the share held out so far nearer a fifth."""
    chosen, held, seen = set(), 0, 0
    for sequence, length in lengths.items():
        seen += length
        if held + length / 2 <= seen / _HELD_OUT_OF:
            chosen.add(sequence)
            held += length
    return chosen or {list(lengths)[-1]}
