"""Videos and a server for them. A frame's level tells its time."""

import contextlib
import http.server
import threading
from fractions import Fraction

import av
import numpy as np


def encode(path, frames, rate=10, codec="ffv1", pixels="gray", rotation=0, **options):
    """Write grey or RGB ``frames``, where None leaves a gap in time."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(frames):
            if image is None:
                continue
            form = "rgb24" if image.ndim == 3 else "gray" if image.dtype == np.uint8 else pixels
            frame = av.VideoFrame.from_ndarray(image, format=form)
            frame.pts, frame.time_base = index, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def flat(levels):
    return [None if level is None else np.full((64, 80), level, np.uint8) for level in levels]


def video(path, rate, seconds):
    """Its level rises by 60 a second."""
    return encode(path, flat(round(n / rate * 60) for n in range(round(rate * seconds))), rate)


def levels(pairs):
    return [
        tuple(None if i is None else round(i.mean()) for i in (pair.visible, pair.infrared))
        for pair in pairs
    ]


@contextlib.contextmanager
def serving(respond):
    """A local server that calls ``respond(request)`` for each GET. Yields its host and port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):
                respond(self)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
