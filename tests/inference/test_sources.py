"""Folders, videos and live cameras. A frame's level tells its time."""

import http.server
import itertools
import threading
import time

import cv2
import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.imaging.video import shown
from ivyolo.inference.sources import open_sources
from tests.data.support import write


def video(path, rate, seconds):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, (80, 64))
    for frame in range(round(rate * seconds)):
        writer.write(np.full((64, 80, 3), round(frame / rate * 60), np.uint8))
    writer.release()
    return path


def levels(moments):
    return [
        tuple(None if i is None else int(i.mean()) for i in (m.visible, m.infrared))
        for m in moments
    ]


@pytest.mark.parametrize("rates", [(30, 10), (10, 30), (30, 30)])
def test_videos_pair_by_time(tmp_path, rates, caplog):
    paths = [video(tmp_path / f"{n}.mkv", rate, 2) for n, rate in enumerate(rates)]
    moments = list(open_sources(*paths, 0)[0])
    assert [moment.time for moment in moments] == pytest.approx(np.arange(60) / 30, abs=1e-3)
    gaps = [abs(a - b) for a, b in levels(moments)]
    assert max(gaps[:-1]) <= (rates[0] != rates[1]) * 2  # the nearest frame, a thirtieth away
    assert not caplog.text


def test_an_offset_and_unequal_lengths(tmp_path, caplog):
    paths = video(tmp_path / "v.mkv", 10, 3), video(tmp_path / "i.mkv", 10, 2)
    seen = levels(open_sources(*paths, 0.5)[0])
    before = [(None, 6 * n) for n in range(5)]
    assert seen == before + [(6 * n, 6 * n + 30 if n < 15 else None) for n in range(30)]
    assert "From 1.50 s the infrared camera has no frames" in caplog.text
    assert "visible ends at 3.00 s, infrared at 1.50 s" in caplog.text


def test_the_slower_video_goes_on_when_the_faster_ends(tmp_path):
    paths = video(tmp_path / "v.mkv", 30, 1), video(tmp_path / "i.mkv", 10, 2)
    assert levels(open_sources(*paths, 0)[0])[30:] == [(None, 6 * n) for n in range(10, 20)]
    assert levels(open_sources(None, paths[1], 0)[0]) == [(None, 6 * n) for n in range(20)]


def test_folders_pair_by_name_and_go_on_with_one_camera(tmp_path, caplog):
    files = {"v/1.png": 1, "v/2.png": 2, "v/10.png": 10, "v/x/1.png": 7, "v/3.png": "broken"}
    write(tmp_path, files | {"i/1.tif": 101, "i/10.png": 110, "i/3.png": 103, "i/x/1.png": 107})
    moments = list(open_sources(tmp_path / "v", tmp_path / "i", 0)[0])
    assert [moment.name for moment in moments] == ["1", "2", "3", "10", "x/1"]
    assert levels(moments) == [(1, 101), (2, None), (None, 103), (10, 110), (7, 107)]
    assert "2.png: has no infrared partner" in caplog.text


@pytest.mark.parametrize(
    ("visible", "infrared", "message"),
    [
        ("a.png", "v", "one kind"),
        ("gone", "v", "gone: no such"),
        ("v", "w", "no two images"),
        ("x.mp4", None, "x.mp4: cannot be opened"),
    ],
)
def test_sources_that_do_not_go_together(tmp_path, visible, infrared, message):
    write(tmp_path, {"a.png": 1, "v/a.png": 1, "w/b.png": 1, "x.mp4": "no video"})
    with pytest.raises(InputError, match=message):
        open_sources(tmp_path / visible, infrared and tmp_path / infrared, 0)


class Camera(http.server.BaseHTTPRequestHandler):
    """Streams as many JPEG frames as its path says, fifty a second."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for level in range(int(self.path[1:])):
            jpeg = cv2.imencode(".jpg", np.full((64, 80, 3), level, np.uint8))[1].tobytes()
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            self.wfile.write(head.encode() + jpeg + b"\r\n")
            time.sleep(0.02)

    def log_message(self, *_):
        pass


def test_live_cameras_give_their_newest_frames_and_may_stop(caplog):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        moments, live = open_sources(f"{address}/200", f"{address}/60", 0)
        seen = levels(time.sleep(0.2) or moment for moment in moments)
        server.shutdown()
    assert live
    assert len(seen) < 60  # frames were skipped, not queued
    assert all(a[0] <= b[0] for a, b in itertools.pairwise(seen))
    assert seen[-1][0] >= 197
    assert (seen[0][1] is not None, seen[-1][1]) == (True, None)
    assert "infrared camera has no frames" in caplog.text


def test_messages_hide_a_cameras_password():
    assert shown("rtsp://admin:p@ss@cam:554/live?token=1") == "rtsp://cam:554/live"
