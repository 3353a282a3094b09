"""Video files: time stamps, depth, damage, URLs and writing."""

import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from ivyolo.imaging.losses import Losses
from ivyolo.imaging.video_writer import VideoWriter
from ivyolo.inference.sources import open_sources
from ivyolo.model.input_settings import ThermalLevels
from tests.imaging.support import encode, flat, levels, serving, video

RAMP = np.tile(np.linspace(700, 1000, 96), (64, 1)).astype(np.uint16)
H264 = {"codec": "libx264", "pixels": "yuv420p"}


def read(visible, infrared, offset=0, **settings):
    losses = Losses()
    pairs, live = open_sources(visible, infrared, offset, losses=losses, **settings)
    assert not live
    return list(pairs), losses.counts


@pytest.mark.parametrize("rates", [(30, 10), (10, 30), (30, 30)])
def test_videos_pair_by_time(tmp_path, rates, caplog):
    pairs, lost = read(*(video(tmp_path / f"{n}.mkv", rate, 2) for n, rate in enumerate(rates)))
    assert [pair.time for pair in pairs] == pytest.approx(np.arange(60) / 30, abs=1e-3)
    gaps = [abs(a - b) for a, b in levels(pairs)]
    assert max(gaps[:-1]) <= (rates[0] != rates[1]) * 2  # the nearest frame, a thirtieth away
    assert not caplog.text
    assert not lost


def test_an_offset_and_unequal_lengths(tmp_path, caplog):
    pairs, lost = read(video(tmp_path / "v.mkv", 10, 3), video(tmp_path / "i.mkv", 10, 2), 0.5)
    before = [(None, 6 * n) for n in range(5)]
    assert levels(pairs) == before + [(6 * n, 6 * n + 30 if n < 15 else None) for n in range(30)]
    assert lost == {"frames with no visible image": 5, "frames with no infrared image": 15}
    assert {pair.sizes for pair in pairs} == {((80, 64), (80, 64))}
    assert "From 1.50 s the infrared camera has no frames" in caplog.text
    assert "visible ends at 3.00 s, infrared at 1.50 s" in caplog.text


def test_the_slower_video_goes_on_when_the_faster_ends(tmp_path):
    paths = video(tmp_path / "v.mkv", 30, 1), video(tmp_path / "i.mkv", 10, 2)
    assert levels(read(*paths)[0])[30:] == [(None, 6 * n) for n in range(10, 20)]
    assert levels(read(None, paths[1])[0]) == [(None, 6 * n) for n in range(20)]


@pytest.mark.parametrize("offset", [0, 0.03, -0.03])
def test_a_gap_in_one_video_drops_nothing_of_the_other(tmp_path, offset):
    visible = encode(tmp_path / "v.mkv", flat([0, 1, None, None, None, 5, 6]))
    pairs, lost = read(visible, encode(tmp_path / "i.mkv", flat(range(7))), offset)
    assert [infrared for _, infrared in levels(pairs)] == list(range(7))
    assert "lost visible frames" not in lost  # a varying rate is no damage


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_last_frame_that_is_shown_for_long_is_no_damage(tmp_path, name):
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream("mpeg4", 10)
        for index, image in enumerate(flat(range(20))):
            frame = av.VideoFrame.from_ndarray(image, format="gray")
            frame.pts = index
            (packet,) = stream.encode(frame)
            packet.duration = 1 if index < 19 else 30
            container.mux(packet)
    pairs, lost = read(tmp_path / name, None)
    assert (len(pairs), lost) == (20, {})


@pytest.mark.parametrize("name", ["b.avi", "b.mkv", "b.ts", "b.h264", "b.mov", "b.flv"])
def test_b_frames_shift_nothing(tmp_path, name):
    frames = flat(range(20, 240, 14))
    plain = encode(tmp_path / "a.mp4", frames, bf="0", **H264)
    pairs, lost = read(plain, encode(tmp_path / name, frames, bf="3", b_strategy="0", **H264))
    assert not lost
    assert np.abs(np.array(levels(pairs)).T - range(20, 240, 14)).max() <= 2


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.avi", "png", "gray16be"), ("a.mkv", "ffv1", "gray12le"), ("a.mkv", "ffv1", "gray16le")],
)
def test_raw_video_keeps_its_depth_and_its_values(tmp_path, name, codec, pixels):
    path = encode(tmp_path / name, [RAMP] * 2, codec=codec, pixels=pixels)
    assert len(np.unique(read(None, path)[0][0].infrared)) == 96
    fixed = read(None, path, levels=ThermalLevels(range=(700, 955)))[0][0].infrared
    assert np.array_equal(fixed, (RAMP - 700).clip(0, 255))


def test_a_dark_visible_video_of_10_bits_stays_dark(tmp_path):
    path = encode(tmp_path / "a.mkv", flat([30]), pixels="yuv420p10le")
    # FFmpeg's fast conversion loses two levels. Taken for 14 bits, the frame would be at 120.
    assert levels(read(path, None)[0])[0][0] in range(28, 33)


def test_false_colour_and_rotation(tmp_path):
    grey = np.tile(np.linspace(0, 255, 96), (64, 1)).astype(np.uint8)
    coloured = cv2.applyColorMap(grey, cv2.COLORMAP_JET)[..., ::-1].copy()
    path = encode(tmp_path / "a.mp4", [coloured] * 2, rotation=90, **H264)
    pair = read(path, path)[0][0]
    assert np.abs(pair.infrared - np.rot90(grey).astype(int)).mean() < 3
    as_opencv_shows_it = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert np.abs(pair.visible - as_opencv_shows_it.astype(int)).mean() < 3


def noisy_video(path, count=100, **settings):
    random = np.random.default_rng(0)
    frames = [random.integers(0, 30, (64, 80), np.uint8) + 2 * n for n in range(count)]
    return encode(path, frames, 25, g="10", **(H264 | settings))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_reading_goes_on_past_damage_and_counts_it(tmp_path, name):
    path = noisy_video(tmp_path / name)
    content = bytearray(path.read_bytes())
    start, length = len(content) // 4, len(content) // 25
    content[start : start + length] = np.random.default_rng(0).bytes(length)
    path.write_bytes(content)
    pairs, lost = read(path, None)
    assert 70 <= len(pairs) == 100 - lost["lost visible frames"] < 100
    assert pairs[-1].time == pytest.approx(99 / 25)
    assert levels(pairs)[-1][0] == pytest.approx(2 * 99 + 14.5, abs=3)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_file_that_was_cut_short_says_so(tmp_path, name, caplog):
    path = noisy_video(tmp_path / name, bf="0")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    pairs, lost = read(path, None)
    assert 30 < len(pairs) == 100 - lost["lost visible frames"] < 70
    assert f"{name}: damaged or cut short" in caplog.text


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_file_by_url_gives_every_frame(tmp_path, name):
    content = noisy_video(tmp_path / name).read_bytes()
    if name == "a.mp4":  # its index goes far past what a reader keeps in memory
        index = content.rindex(b"moov") - 4
        content = (
            content[:index] + (1 << 23).to_bytes(4) + b"free".ljust((1 << 23) - 4) + content[index:]
        )

    def respond(request):  # like the simplest servers, it ignores a request for a range
        request.send_response(200)
        request.send_header("Content-Length", len(content))
        request.end_headers()
        request.wfile.write(content)

    with serving(respond) as host:
        pairs, lost = read(f"http://{host}/{name}", tmp_path / name)
    assert (len(pairs), lost) == (100, {})


def test_a_written_video_keeps_its_times_and_colours(tmp_path):
    times = [5.0, 5.04, 5.5, 7.0]
    with VideoWriter(tmp_path / "a:b.mkv", 25) as writer:
        for time in times:
            writer.write(np.full((32, 48, 3), (200, 40, 90), np.uint8), time)
    with av.open(f"file:{tmp_path}/a:b.mkv") as container:
        frames = list(container.decode(video=0))
    assert [frame.time + 5 for frame in frames] == pytest.approx(times)
    assert frames[-1].to_ndarray(format="rgb24")[9, 9] == pytest.approx([200, 40, 90], abs=4)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize("count", [3, 60])  # the disk fills on closing, or well before
def test_a_video_that_cannot_be_written_is_an_error(tmp_path, count):
    program = f"""
import resource, numpy
from ivyolo.imaging.video_writer import VideoWriter
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
with VideoWriter({str(tmp_path / "a.mkv")!r}, 25) as writer:
    for n in range({count}):
        writer.write(numpy.random.default_rng(n).integers(0, 255, (64, 64, 3), "u1"), n / 25)
"""
    result = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith(f"File too large: '{tmp_path}/a.mkv'\n")
