import pytest

from ivyolo import InputError
from ivyolo.imaging.points import read_points


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 3 4",
        "Rig two\r\nx1,y1,x2,y2\r\n\r\n1.5,2,3,4\r\n",
        "IR_x;IR_y;note;RGB_x;RGB_y\n3;4;door;1,5;2",
    ],
)
def test_points_read_alike_however_they_are_saved(text, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    assert read_points(tmp_path / "p.csv").tolist() == [[[1.5, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3 4\n#DIV/0! 2 3 4", "line 2: '#DIV/0!'"),
        ("1,5;2;3;4\n1.000;2;3;4", "line 2: 1.000 is ambiguous"),
        ("infrared x, infrared y, visible x, visible y\n1, 2, 3, 4", "line 1: put the visible"),
        ("1 2 3", "line 1: 3 fields"),
    ],
)
def test_what_would_be_misread_is_refused(text, message, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(tmp_path / "p.csv")
