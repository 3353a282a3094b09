"""Pairing, untidy files, bad rows, limits and made splits."""

import cv2
import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from ivyolo.data.splitting import hold_out
from tests.data.support import voc, write

CLEAN = "0 0.5 0.25 0.25 0.125\n1 0.5 0.5 0.5 0.5\n"


def one_frame(root, labels, suffix="txt"):
    files = {"visible/a.png": 1, "infrared/a.png": 2, f"labels/a.{suffix}": labels}
    return write(root, files | {"data.yaml": "names: [cat, dog]"})


def test_a_missing_or_broken_frame_shifts_nothing(tmp_path, caplog):
    for number in range(1, 7):
        files = {f"visible/val/{number}.png": number, f"infrared/val/{number}.png": 100 + number}
        write(tmp_path, files | {f"labels/val/{number}.txt": f"{number} .5 .5 .1 .1"})
    (tmp_path / "infrared/val/2.png").unlink()
    (tmp_path / "visible/val/3.png").unlink()
    write(tmp_path, {"visible/val/5.png": "no image", "visible/val/._1.png": "clutter"})
    pairs = open_dataset(tmp_path)
    assert [(s.visible.max(), s.infrared.max(), s.labels.item()) for s in pairs] == [
        (n, 100 + n, n) for n in (1, 4, 6)
    ]
    assert [item.kind for item in pairs.skipped] == [
        "no infrared partner",
        "no visible partner",
        "broken image",
    ]
    assert all(name in caplog.text for name in ("visible/val/2.png", "infrared/val/3.png", "5.png"))


def test_names_pair_across_case_suffix_and_spelling(tmp_path):
    files = {"Visible/Caf\u00e9 (1).v2.JPG": 1, "INFRARED/cafe\u0301 (1).v2.png": 2}
    (sample,) = open_dataset(write(tmp_path, files | {"Labels/CAF\u00c9 (1).v2.TXT": CLEAN}))
    assert (sample.name, len(sample.boxes)) == ("Caf\u00e9 (1).v2", 2)


def test_two_candidates_are_an_error(tmp_path):
    with pytest.raises(InputError, match=r"a\.jpg and .*a\.png: two files"):
        open_dataset(write(one_frame(tmp_path, CLEAN), {"infrared/a.jpg": 3}))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace(" ", "\t").replace("\n", "  \n \n"),
        CLEAN.replace("0 ", "0.0 ").replace("1 ", "1e0 "),
        CLEAN.replace(" ", ",") + ",,,,\n",
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", ",").replace("0,", "0 ,"),
        CLEAN.replace(".", ",").replace(" ", ";"),
        CLEAN.replace(".", ","),
        "# class x y w h\n" + CLEAN.strip(),
    ],
)
def test_untidy_rows_read_like_clean_ones(tmp_path, text):
    (sample,) = open_dataset(one_frame(tmp_path, text))
    assert sample.boxes.tolist() == [[40, 16, 20, 8, 0], [40, 32, 40, 32, 0]]
    assert sample.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("5 .5 .5 .1 .1", r"class 5 is not among the 2 names in data.yaml \(cat, dog\)"),
        ("0.5 .5 .5 .1 .1", "class 0.5 is not a whole number"),
        ("-1 .5 .5 .1 .1", "class -1"),
        ("0 .5 .5 .1", "4 fields"),
        ("0 .5 .5 .1 .1 .9", "6 fields"),
        ("0 .5 oops .1 .1", "'oops' is not a finite number"),
        ("0 .5 nan .1 .1", "'nan' is not a finite number"),
        ("0 40 32 8 8", "40 is no fraction"),
        ("0 .5 .5 -.1 .1", "the box has a negative width"),
    ],
)
def test_a_bad_row_names_file_line_and_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 4: {cause}"):
        open_dataset(one_frame(tmp_path, f"{CLEAN}\n{row}"))


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("txt", CLEAN.encode("utf-16"), "not UTF-8"),
        ("txt", CLEAN * 25_001, "limit of 50000 labels"),
        ("txt", " " * 17_000_000, "limit of 16 MB"),
        ("xml", "<annotation><object>", "not valid XML"),
        ("xml", voc(("cow", 1, 1, 2, 2)), "object 1: class cow is not among"),
        ("xml", voc(("CAT", 1, 1, 2, 2), ("dog", 1, 1, 2)), "object 2: a number is missing"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, suffix, content, cause):
    with pytest.raises(InputError, match=rf"a\.{suffix}.*{cause}"):
        open_dataset(one_frame(tmp_path, content, suffix))


def test_opening_reads_no_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(cv2, "imdecode", None)
    assert len(open_dataset(one_frame(tmp_path, CLEAN))) == 1


def test_classes_without_a_list_are_numbered_alike_in_every_split(tmp_path):
    for split, name in (("train", "ant"), ("val", "bee")):
        files = {f"visible/{split}/1.png": 1, f"infrared/{split}/1.png": 2}
        write(tmp_path, files | {f"labels/{split}/1.xml": voc((name, 1, 1, 5, 5))})
    pairs = open_dataset(tmp_path)
    assert (pairs.names, pairs[0].labels.tolist()) == (["ant", "bee"], [1])


def test_a_made_split_is_blocks_of_neighbours(tmp_path):
    for number in range(1, 16):
        write(tmp_path, {f"rgb/{number}.png": 1, f"ir/{number}.png": 2, f"labels/{number}.txt": ""})
    train, val = ([int(f.name) for f in open_dataset(tmp_path, s).frames] for s in ("train", "val"))
    assert (train, val) == (list(range(1, 13)), [13, 14, 15])
    with pytest.raises(InputError, match="no test split"):
        open_dataset(tmp_path, "test")


@pytest.mark.parametrize("sequences", [2, 3, 12])
def test_sequences_are_held_out_whole(sequences):
    names = [f"clip{clip}_frame{frame}" for clip in range(sequences) for frame in range(20)]
    held = np.reshape(hold_out(names)[0], (sequences, 20))
    assert (held.all(1) | ~held.any(1)).all()
    assert 0.1 <= held.mean() <= 0.5
