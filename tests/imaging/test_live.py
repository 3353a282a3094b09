"""Live cameras, served locally, and the passwords in their addresses."""

import base64
import itertools
import time
import traceback
from contextlib import closing

import cv2
import numpy as np
import pytest

from ivyolo import InputError
from ivyolo.imaging import live
from ivyolo.imaging.addresses import shown, with_quoted_password
from ivyolo.imaging.losses import Losses
from ivyolo.inference.sources import open_sources
from tests.imaging.support import levels, serving


def stream(request, frame_levels):
    """Motion JPEG at 100 frames a second."""
    request.send_response(200)
    request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
    request.end_headers()
    for level in frame_levels:
        jpeg = cv2.imencode(".jpg", np.full((64, 80, 3), level, np.uint8))[1].tobytes()
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
        request.wfile.write(head.encode() + jpeg + b"\r\n")
        time.sleep(0.01)


def test_a_slow_reader_gets_the_newest_frames_and_a_count_of_the_others():
    losses = Losses()
    with serving(lambda request: stream(request, range(256))) as host:
        pairs, is_live = open_sources(f"http://{host}/a", None, losses=losses)
        with closing(pairs):
            seen = [
                level
                for level, _ in levels(time.sleep(0.1) or p for p in itertools.islice(pairs, 5))
            ]
    assert is_live
    assert seen == sorted(seen)
    assert losses.counts["live frames skipped to keep up"] >= seen[-1] + 1 - len(seen) > 5


def test_a_camera_that_drops_out_is_reopened(monkeypatch, caplog):
    monkeypatch.setattr(live, "STALE_AFTER", 0.3)
    seen, connections, losses = [], itertools.count(), Losses()

    def respond(request):
        if request.path == "/visible":
            stream(request, [10] * 3000)
        elif next(connections) == 0:
            stream(request, [50] * 60)
        elif (10, None) in seen:
            stream(request, [90] * 3000)
        else:
            request.send_error(503)

    with serving(respond) as host:
        pairs, _ = open_sources(f"http://{host}/visible", f"http://{host}/thermal", losses=losses)
        with closing(pairs):
            for pair in itertools.islice(pairs, 2000):
                seen += levels([pair])
                if seen[-1] == (10, 90):
                    break
    assert [key for key, _ in itertools.groupby(i for _, i in seen)][-3:] == [50, None, 90]
    assert losses.counts["lost connections"] == 1
    assert "infrared camera has frames again" in caplog.text


def test_a_stream_fails_once_every_camera_stays_away(monkeypatch, caplog):
    monkeypatch.setattr(live, "GIVE_UP_AFTER", 0.5)
    connections = itertools.count()

    def respond(request):
        stream(request, [50] * 20) if next(connections) == 0 else request.send_error(503)

    with serving(respond) as host, pytest.raises(InputError, match="no frame came") as error:
        list(open_sources(None, f"http://admin:secret@{host}/pwd=secret")[0])
    assert "reconnecting" in caplog.text
    assert "secret" not in caplog.text + str(error.value)


def test_a_refused_password_is_in_no_message():
    sent = []

    def respond(request):
        sent.append(request.headers["Authorization"])
        request.send_response(401)
        request.send_header("WWW-Authenticate", 'Basic realm="camera"')
        request.end_headers()

    password = "s3cret" + "%2Fword"
    with serving(respond) as host, pytest.raises(InputError, match=host) as error:
        open_sources(f"http://admin:{password}@{host}/{password}?pwd={password}", None)
    assert sent[-1] == "Basic " + base64.b64encode(b"admin:s3cret/word").decode()
    assert password not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("address", "text"),
    [
        ("rtsp://admin:p@ss@cam:554/live?token=1", "rtsp://cam:554/..."),
        ("rtsp://cam/user=admin&password=secret&channel=1.sdp", "rtsp://cam/..."),
        ("rtsps://[::1]:7441/secret", "rtsps://[::1]:7441/..."),
        ("http://cam?pwd=secret", "http://cam/..."),
        ("rtsp://admin:sec/ret@cam/live", "rtsp://(address hidden)"),
        ("rtsp://admin:123/456@cam/live", "rtsp://(address hidden)"),
        ("http://cam/video?pwd=sec@ret", "http://(address hidden)"),
        ("rtsp:/admin:secret@cam/live", "(address hidden)"),
        ("admin:secret@cam/live", "cam/..."),
        ("cam.local/secret/live", "cam.local/..."),
        ("cam:554/user=admin_password=secret", "cam:554/..."),
        ("videos/gone.mp4", "videos/gone.mp4"),
        (0, "0"),
    ],
)
def test_only_the_host_of_an_address_is_shown(address, text):
    assert shown(address) == text


def test_an_address_with_no_scheme_is_not_echoed():
    with pytest.raises(InputError, match=r"^cam/\.\.\.: no such file or folder; a URL starts with"):
        open_sources(f"admin:{'secret' * 99}@cam/live", None)


def test_a_password_may_hold_what_ends_a_host():
    assert with_quoted_password("rtsp://me:a/b#c@cam/live") == "rtsp://me:a%2Fb%23c@cam/live"
    for url in ("rtsp://me:a@cam/live", "http://cam:80/a@b", "http://me:a@cam/b@c"):
        assert with_quoted_password(url) == url
