"""The metadata and the checksum of an exported file.

Each entry of the metadata is JSON. ``checksum`` is the SHA-256 of the whole file as it would be
with 64 zeros in the digest's place, so it can be verified without the ``onnx`` package.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ivyolo._support.files import MEGABYTE, AnyPath, read_bytes
from ivyolo.errors import InputError

if TYPE_CHECKING:
    import onnx

_ZERO_DIGEST = "0" * 64


class OnnxFile(NamedTuple):
    """The bytes of an exported network, and its path for messages."""

    path: str
    content: bytes

    @classmethod
    def read(cls, path: AnyPath) -> "OnnxFile":
        """Read the file at ``path`` whole."""
        return cls(str(path), read_bytes(path, 2048 * MEGABYTE))

    def verified(self, metadata: Mapping[str, str]) -> dict[str, Any]:
        """The file's ``metadata``, parsed, if its content matches the checksum there."""
        values = {}
        for key, text in metadata.items():
            with contextlib.suppress(ValueError):  # other tools add entries of their own
                values[key] = json.loads(text)
        if "checksum" in metadata:
            digest = str(values.get("checksum"))
            unsigned = self.content.replace(_entry(digest), _entry(_ZERO_DIGEST))
            if hashlib.sha256(unsigned).hexdigest() != digest:
                raise InputError(
                    f"{self.path}: a damaged file (its content does not match its checksum). If"
                    " you changed it on purpose, delete `checksum` from its metadata"
                )
        return values


def serialize(model: "onnx.ModelProto", metadata: Mapping[str, Any]) -> bytes:
    """The content of a file that holds ``model``, this metadata and a checksum."""
    del model.metadata_props[:]
    for key, value in {"checksum": _ZERO_DIGEST, **metadata}.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    unsigned = model.SerializeToString()
    digest = hashlib.sha256(unsigned).hexdigest()
    model.metadata_props[0].value = json.dumps(digest)
    return model.SerializeToString()


def _entry(digest: str) -> bytes:
    return json.dumps(digest).encode()
