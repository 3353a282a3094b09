import pytest

from ivyolo import InputError
from ivyolo.data import open_dataset
from tests.data.support import frame_names, pairs, write

NAMES = ["day/1D", "day/2D", "night/1N", "night/10N"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    lists = {
        "chosen.txt": "\ufeff# two\r\nnight\\1N.png,checked\r\n\r\n./infrared/val/day/2d.png\r\n"
    }
    return write(tmp_path_factory.mktemp("night"), pairs(f"val/{name}" for name in NAMES) | lists)


@pytest.mark.parametrize(
    ("subset", "expected"),
    [
        ("*N", NAMES[2:]),
        ("*d.png", NAMES[:2]),
        ("night", NAMES[2:]),
        ("*/night/*", NAMES[2:]),
        ("visible/val/day", NAMES[:2]),
        ("night/1?", ["night/1N"]),
        (["10N", "day/*", "day/1D"], [*NAMES[:2], "night/10N"]),
    ],
)
def test_patterns(root, subset, expected):
    assert frame_names(open_dataset(root, subset=subset)) == expected


def test_a_list(root):
    dataset = open_dataset(root, subset=root / "chosen.txt")
    assert frame_names(dataset) == ["day/2D", "night/1N"]
    assert "2 of its 4 frames" in dataset.origin


@pytest.mark.parametrize(
    ("subset", "message"),
    [("dusk*", "none of the 4 .* day/1D"), ("gone.txt", "No such"), ([], "empty")],
)
def test_selecting_nothing_is_an_error(root, subset, message):
    with pytest.raises(InputError, match=message):
        open_dataset(root, subset=subset)
