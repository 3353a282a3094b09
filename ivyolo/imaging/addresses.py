"""The addresses of videos and cameras, which may hold passwords."""

import os
import re
from urllib.parse import quote

from ivyolo._support.files import AnyPath

Address = AnyPath | int

_SCHEME = r"[A-Za-z][\w+.-]*://"
_HOST = r"(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?"


def is_url(address: Address) -> bool:
    """Whether it starts with a scheme, such as ``rtsp://``."""
    return isinstance(address, str) and bool(re.match(_SCHEME, address))


def shown(address: Address) -> str:
    """The address for messages. Of anything that may be a URL, only the scheme and host are kept,
    since cameras take passwords in the user name, the path and the query alike."""
    text = str(address)
    if not is_url(text) and _is_plainly_a_path(text):
        return text
    parts = re.fullmatch(rf"({_SCHEME})?(?:[^/?#]*@)?({_HOST})([/?#][^@]*)?", text)
    if parts is None:  # as when a "/" comes before an "@": either side may be the secret
        start = re.match(_SCHEME, text)
        return f"{start[0] if start else ''}(address hidden)"
    scheme, host, rest = parts.groups("")
    return scheme + host + ("/..." if rest.strip("/") else "")


def with_quoted_password(url: str) -> str:
    """Percent-encode a password's "/", "?" and "#", which would be taken for the host's end."""
    parts = re.fullmatch(rf"({_SCHEME}[^:/@\[]+:)(.*)(@[^@]*)", url)
    if parts is None or re.match(rf"{_SCHEME}(?:[^/?#]*@)?{_HOST}(?:[/?#]|$)", url):
        return url
    return parts[1] + quote(parts[2], safe="%") + parts[3]


def _is_plainly_a_path(text: str) -> bool:
    folder = os.path.dirname(text)  # noqa: PTH120 (a Path raises for a long name, and shows it)
    if os.path.lexists(text) or (folder.strip("/") and os.path.lexists(folder)):
        return True
    starts_with_a_host = re.match(r"/*(?:[\w-]+(?:\.[\w-]+)+|localhost)/", text)
    return not starts_with_a_host and not re.search(r"[@:=?&;]", text)
