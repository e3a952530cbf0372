"""Frames as they cross the socket: decoded without a protobuf library, recorded, and played back from either side.

A recording has one frame on each line, in hex, after ">" for a command or "<" for a reply. A blank line ends a
connection.
"""

from __future__ import annotations

import contextlib
import re
import socket
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HEADER = struct.Struct("<II")  # the size of the payload, and the number of descriptors
BUFFER_SIZE = 1 << 16

Schema = dict[tuple[str, int], tuple[str, str]]  # (message, number) -> (type, name)
Conversation = list[tuple[str, bytes]]


def read_schema(path: Path) -> Schema:
    """Reads the lines that surface.schema() gives."""
    fields = re.findall(r"^(\w+): (?:oneof \w+ |repeated )?(\w+) (\w+) = (\d+)$", path.read_text(), re.MULTILINE)
    return {(message, int(number)): (kind, name) for message, kind, name, number in fields}


def _varint(data: bytes) -> tuple[int, bytes]:
    end = next(i for i, byte in enumerate(data) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[:end])), data[end:]


def decode(schema: Schema, message: str, data: bytes) -> dict[str, list[Any]]:
    """Leaves out the fields that the schema lacks, as a client of that release would."""
    fields: dict[str, list[Any]] = {}
    while data:
        key, data = _varint(data)
        value: Any
        if key & 7 == 0:
            value, data = _varint(data)
        else:
            size, data = _varint(data) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], data)
            value, data = data[:size], data[size:]
        if (message, key >> 3) in schema:
            kind, name = schema[message, key >> 3]
            nested = (kind, 1) in schema and isinstance(value, bytes)
            fields.setdefault(name, []).append(decode(schema, kind, value) if nested else value)
    return fields


def receive(peer: socket.socket) -> bytes:
    """Gives a frame without its descriptor, or nothing once the peer has closed."""
    frame = peer.recv(HEADER.size)
    while frame and (missing := HEADER.size + HEADER.unpack_from(frame)[0] - len(frame)):
        piece = peer.recv(missing)
        if not piece:
            raise ConnectionError("the peer closed in the middle of a frame")
        frame += piece
    return frame


def send(peer: socket.socket, frame: bytes) -> None:
    """A frame that had a descriptor gets a new buffer of zeros."""
    if not HEADER.unpack_from(frame)[1]:
        peer.sendall(frame)
        return
    with tempfile.TemporaryFile() as memory:
        memory.truncate(BUFFER_SIZE)
        socket.send_fds(peer, [frame], [memory.fileno()])


def connect(path: Path) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(60)
    peer.connect(str(path))
    return peer


@contextlib.contextmanager
def listening(path: Path, serve: Callable[[socket.socket], None]) -> Iterator[None]:
    """Serves one connection after another, in a thread."""

    def accept_all() -> None:
        with contextlib.suppress(OSError):  # the shutdown below ends it
            while True:
                with listener.accept()[0] as peer, contextlib.suppress(ConnectionError):
                    peers.append(peer)
                    serve(peer)

    peers: list[socket.socket] = []
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept_all, daemon=True).start()
        try:
            yield
        finally:
            for end in [listener, *peers]:
                with contextlib.suppress(OSError):  # it may be closed already
                    end.shutdown(socket.SHUT_RDWR)
            path.unlink()


def write_recording(path: Path, conversations: list[Conversation]) -> None:
    path.write_text("\n".join("".join(f"{way} {frame.hex()}\n" for way, frame in frames) for frames in conversations))


def read_recording(path: Path) -> list[Conversation]:
    blocks = path.read_text().split("\n\n")
    return [[(line[0], bytes.fromhex(line[2:])) for line in block.splitlines()] for block in blocks]


def _split(frame: bytes) -> tuple[bytes, bytes]:
    """Gives the encoded id, which comes first in both a command and a reply, and the rest."""
    body = _varint(frame[HEADER.size + 1 :])[1]
    return frame[HEADER.size : -len(body)], body


def recorded_daemon(path: Path, release: Path) -> contextlib.AbstractContextManager[None]:
    """Stands in for the daemon of a release. It computes nothing, and only repeats that daemon's replies.

    A command gets the replies to the same command in the recording, or else to the first of its kind.
    """
    answers: dict[bytes, list[bytes]] = {}
    for frames in read_recording(release / "wire.txt"):
        for number, body in (_split(frame) for way, frame in frames if way == ">"):
            replies = [frame for way, frame in frames if way == "<" and _split(frame)[0] == number]
            answers.setdefault(body, replies)
            answers.setdefault(body[:1], replies)

    def serve(peer: socket.socket) -> None:
        while command := receive(peer):
            number, body = _split(command)
            for reply in answers.get(body) or answers[body[:1]]:
                payload = number + _split(reply)[1]
                send(peer, HEADER.pack(len(payload), HEADER.unpack_from(reply)[1]) + payload)

    return listening(path, serve)
