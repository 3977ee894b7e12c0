"""Request headers in, and gRPC's fixed response headers out."""

from typing import NamedTuple
from urllib.parse import quote

import hpack

from picker.extproc.http2.frames import Code, Http2Error

MAX_HEADER_BYTES = 16_384  # as sent, and again once decoded
MAX_FRAGMENTS = 16
# We never index, so the peer's table size cannot matter; saying so first is valid in every block.
_EMPTY_TABLE = b"\x20"
_TABLE_REFERENCES = bytes(range(0x81, 0xFF))
_MAX_REMEMBERED_BLOCKS = 16


class RequestHead(NamedTuple):
    path: str
    is_grpc: bool


class HeaderReader:
    def __init__(self) -> None:
        self._decoder = hpack.Decoder(max_header_list_size=MAX_HEADER_BYTES)
        # A proxy sends the same few table references for every call, and hpack is slow.
        self._remembered: dict[bytes, RequestHead] = {}

    def read(self, block: bytes) -> RequestHead:
        if (head := self._remembered.get(block)) is not None:
            return head
        try:
            fields = dict(self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            raise Http2Error(Code.COMPRESSION_ERROR, type(error).__name__) from None
        is_grpc = fields.get(b":method") == b"POST" and fields.get(b"content-type", b"").startswith(
            b"application/grpc"
        )
        head = RequestHead(fields.get(b":path", b"").decode("latin-1"), is_grpc)
        may_have_changed_table = bool(block.translate(None, _TABLE_REFERENCES))
        if may_have_changed_table or len(self._remembered) >= _MAX_REMEMBERED_BLOCKS:
            self._remembered.clear()
        else:
            self._remembered[block] = head
        return head


def _literal(name: bytes, value: bytes) -> bytes:
    return b"\0%c%b%c%b" % (len(name), name, len(value), value)


def response_head(status: int = 200) -> bytes:
    return (
        _EMPTY_TABLE + _literal(b":status", b"%d" % status) + _literal(b"content-type", b"application/grpc")
    )


def trailers(status: int, message: str, *, alone: bool) -> bytes:
    """`alone` is for a call that ends before any message, whose one block is its head too."""
    block = (response_head() if alone else _EMPTY_TABLE) + _literal(b"grpc-status", b"%d" % status)
    # Under 127 bytes, a length takes one byte.
    return block + _literal(b"grpc-message", quote(message, safe=" :,'")[:126].encode()) if message else block
