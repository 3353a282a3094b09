"""Decoding a video file, a stream or a camera with PyAV."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ivyolo.errors import InputError
from ivyolo.imaging.addresses import Address, is_url, shown
from ivyolo.imaging.containers import is_live, open_container
from ivyolo.imaging.files import MOST_PIXELS, TOO_LARGE, Size
from ivyolo.imaging.losses import Losses

if TYPE_CHECKING:
    from av import Packet, VideoFrame

DEFAULT_RATE = 25.0
_MOST_FAILED_READS = 100  # in a row
_PACKET_OVERHEAD = 128  # more bytes than Matroska puts between two packets
_MATROSKA = "matroska,webm"


class _Damage:
    """Works out how many frames damage has cost.

    Gaps in time count only once damage was seen, since a healthy video's rate may vary.
    """

    def __init__(self) -> None:
        self.is_seen = False
        self.frames = 0  # that were read
        self.blemished = 0  # of those
        self.lost = 0
        self._packets = 0
        self._is_spreading = False

    def add_error(self) -> None:
        self.is_seen = self._is_spreading = True

    def add_packet(self, packet: "Packet") -> None:
        self._packets += not packet.is_discard
        self.is_seen |= packet.is_corrupt

    def add_frame(self, frame: "VideoFrame", missed: int) -> None:
        """``missed`` frames would have fitted between the last one and this."""
        # Frames are predicted from earlier ones, so damage spreads until a key frame.
        self._is_spreading = frame.is_corrupt or (self._is_spreading and not frame.key_frame)
        self.is_seen |= self._is_spreading
        if self.is_seen or not self.frames:
            self.lost += max(0, missed)
        self.frames += 1
        self.blemished += self._is_spreading

    def add_end(self, missed: int) -> None:
        """``missed`` frames would have fitted before the end that the header states."""
        if self.is_seen:
            self.lost = max(self.lost + max(0, missed), self._packets - self.frames)
        elif missed > 1:
            self.lost += missed


class Video:
    """An opened source, read once from its start. ``camera`` names it in messages."""

    def __init__(self, address: Address, camera: str) -> None:
        from av.video.reformatter import VideoReformatter

        self.address, self.camera = address, camera
        self.name = shown(address) + (f" ({camera})" if is_url(address) else "")
        self._container = open_container(address, self.name)
        self._stream = cast(Any, self._container.streams.best("video"))
        if self._stream is None:
            self.close()
            raise InputError(f"{self.name}: cannot be opened as a video, since it holds no picture")
        self._decoder = self._stream.codec_context
        if self._decoder is None or self._decoder.width * self._decoder.height > MOST_PIXELS:
            self.close()
            cause = f"frames of {TOO_LARGE}" if self._decoder else "a codec that PyAV lacks"
            raise InputError(f"{self.name}: has {cause}")
        self.size: Size = self._decoder.width, self._decoder.height
        self.is_live = is_live(address, self._container)
        rates = self._stream.guessed_rate, self._stream.average_rate
        self.rate = next((float(rate) for rate in rates if rate and rate <= 1000), DEFAULT_RATE)

        # Decoding several frames at once adds delay, and pays only for large ones.
        is_large = self.size[0] * self.size[1] > 1_000_000
        self._decoder.thread_type = "AUTO" if is_large and not self.is_live else "NONE"
        self._reformatter = VideoReformatter()
        self._damage = _Damage()

    def close(self) -> None:
        """Let go of the file or the connection."""
        self._container.close()

    def frames(self, losses: Losses) -> Generator[tuple[float, "VideoFrame"], None, None]:
        """Each frame with its time stamp in seconds, so that a missing one shifts nothing.

        Reading goes on past damage. At the end ``losses`` gets the frames that it cost.
        """
        damage = self._damage
        last, shift = -1 / self.rate, 0.0
        try:
            for frame in self._decoded():
                stamp = self._time_of(frame)
                time = last + 1 / self.rate if stamp is None else stamp + shift
                if time < last - 1:  # the clock was reset, as where two recordings were joined
                    shift, time = shift + last + 1 / self.rate - time, last + 1 / self.rate
                elif time <= last and damage.is_seen and damage.frames:
                    continue  # damage has let it out too late
                time = max(time, last + 0.001)
                damage.add_frame(
                    frame, missed=0 if self.is_live else round((time - last) * self.rate) - 1
                )
                last = time
                yield time, frame
            if not damage.frames:
                raise InputError(f"{self.name}: holds no frame that can be read")
            # Where the rate varies, the last frame may be shown for long.
            end = last + max(1 / self.rate, float((frame.duration or 0) * self._stream.time_base))
            damage.add_end(missed=round((self._stated_length() - end) * self.rate))
        finally:
            if damage.lost:
                detail = (
                    f"{self.name}: damaged or cut short; {damage.lost} frames could not be read"
                )
                losses.add(f"lost {self.camera} frames", detail, damage.lost)
            if damage.blemished:
                detail = f"{self.name}: {damage.blemished} frames were decoded from damaged data"
                losses.add(f"damaged {self.camera} frames", detail, damage.blemished)

    def pixels(self, frame: "VideoFrame") -> np.ndarray:
        """Grey or RGB, upright. Infrared keeps its depth, and raw values are not rescaled."""
        bits, name = frame.format.components[0].bits, frame.format.name
        is_infrared = self.camera == "infrared"
        if name.startswith("grayf"):
            image = frame.to_ndarray()
        elif name.startswith("gray") and (bits == 16 or (is_infrared and 8 < bits < 16)):
            dtype = ">u2" if frame.format.is_big_endian else "<u2"
            image = _plane(frame.planes[0], dtype).astype(np.uint16)
        else:
            target = "rgb24"
            if is_infrared and bits > 8:
                target = "rgb48le"
            elif name == "gray" or (is_infrared and _is_colourless(frame)):
                target = "gray"
            image = self._reformatter.reformat(frame, format=target).to_ndarray()
        image = np.rot90(image, round(frame.rotation / 90))
        self.size = image.shape[1], image.shape[0]
        return image

    def _decoded(self) -> Iterator["VideoFrame"]:
        """The frames in the order of display."""
        import av

        for packet in self._packets():
            try:
                yield from self._decoder.decode(packet)
            except av.FFmpegError:
                self._damage.add_error()
        for _ in range(_MOST_FAILED_READS):  # the frames that the decoder still holds
            try:
                yield from self._decoder.decode(None)
                return
            except av.EOFError:
                return
            except av.FFmpegError:
                self._damage.add_error()

    def _packets(self) -> Iterator["Packet"]:
        import av

        # Matroska's reader steps over damage without an error, which shows as unread bytes.
        is_matroska = self._container.format.name == _MATROSKA
        failures, read_to = 0, 0
        while failures < _MOST_FAILED_READS:
            try:
                for packet in self._container.demux():
                    if is_matroska and packet.pos is not None:
                        if 0 < read_to < packet.pos - _PACKET_OVERHEAD:
                            self._damage.is_seen = True
                        read_to = max(read_to, packet.pos) + packet.size
                    if packet.size and packet.stream_index == self._stream.index:
                        failures = 0
                        self._damage.add_packet(packet)
                        yield packet
                return
            except av.FFmpegError as error:
                self._damage.add_error()
                if self.is_live or not isinstance(error, av.InvalidDataError):
                    return
                failures += 1

    def _time_of(self, frame: "VideoFrame") -> float | None:
        stamp, delay = frame.pts, 0.0
        if self._container.format.name == "avi":
            # AVI stores only the times of decoding, and B-frames delay each frame's display.
            stamp, delay = frame.dts, self._decoder.reorder_depth / self.rate
        if stamp is None:
            return None
        return float((stamp - (self._stream.start_time or 0)) * self._stream.time_base) - delay

    def _stated_length(self) -> float:
        """In seconds, from the header, or 0 if it does not say."""
        stream, container = self._stream, self._container
        if self.is_live:
            return 0
        if container.format.name == "avi":
            return float(stream.frames * stream.time_base)
        if container.format.name == _MATROSKA:
            # Matroska states where it ends, and with sound that may be after the last frame.
            start = float((stream.start_time or 0) * stream.time_base)
            if tag := stream.metadata.get("DURATION"):
                hours, minutes, seconds = map(float, tag.split(":"))
                return hours * 3600 + minutes * 60 + seconds - start
            return (container.duration or 0) / 1e6 - start if len(container.streams) == 1 else 0
        return float((stream.duration or 0) * stream.time_base) if stream.frames else 0


def _plane(plane: Any, dtype: str) -> np.ndarray:
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def _is_colourless(frame: "VideoFrame") -> bool:
    if frame.format.name not in ("yuv420p", "yuvj420p"):
        return False
    chromas = (_plane(plane, "u1") for plane in frame.planes[1:3])
    return all(chroma.min() >= 125 and chroma.max() <= 131 for chroma in chromas)
