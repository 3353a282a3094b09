"""Opening a video file, a URL or a camera with PyAV."""

import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

from ivyolo.errors import InputError
from ivyolo.imaging.addresses import Address, is_url, with_quoted_password

if TYPE_CHECKING:
    from av.container import InputContainer

_TIMEOUTS = (10.0, 5.0)  # seconds to connect, and to wait for each packet
# This reads an AVI file through its index, which keeps the times right after a damaged stretch.
_FILE_OPTIONS = {"fflags": "+sortdts"}
_NETWORK_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000", "fpsprobesize": "5"}


def is_device(address: Address) -> bool:
    """A camera's number, or its device file."""
    if isinstance(address, int):
        return True
    if os.path.exists(address):  # noqa: PTH110 (a Path raises for a long URL, and shows it)
        return Path(address).is_char_device()
    return str(address).isdecimal()


def is_live(address: Address, container: "InputContainer") -> bool:
    """A camera, or a URL that states neither a size nor a length."""
    has_an_end = bool(container.size or container.duration)
    return is_device(address) or (is_url(address) and not has_an_end)


def open_container(address: Address, name: str) -> "InputContainer":
    """Open it for reading. Errors call it ``name``, and never hold the address."""
    import av

    try:
        if is_url(address):
            return _open_url(with_quoted_password(str(address)))
        if not is_device(address):
            return av.open(f"file:{address}", container_options=_FILE_OPTIONS)
        if sys.platform == "darwin":
            return av.open(str(address), format="avfoundation", options={"framerate": "30"})
        device = f"/dev/video{address}" if str(address).isdecimal() else str(address)
        return av.open(device, format="v4l2", timeout=_TIMEOUTS)
    except (av.FFmpegError, OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
    raise InputError(f"{name}: cannot be opened as an image, a video or a camera ({cause})")


def _open_url(url: str) -> "InputContainer":
    import av

    container = av.open(url, options=_NETWORK_OPTIONS, timeout=_TIMEOUTS)
    is_mp4_file = container.size and "mp4" in container.format.name
    if is_mp4_file and (copy := _download_unless_seekable(url)):
        container.close()
        return av.open(copy, "r")
    return container


def _download_unless_seekable(url: str) -> IO[bytes] | None:
    """An MP4's index often follows its frames, and simple servers cannot go back for them."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or parts.username:
        return None
    request = urllib.request.Request(url, headers={"Range": "bytes=0-"})
    with urllib.request.urlopen(request, timeout=_TIMEOUTS[0]) as response:
        if response.status == http.client.PARTIAL_CONTENT:
            return None
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (it goes when the container does)
        shutil.copyfileobj(response, copy)
    copy.seek(0)
    return copy
