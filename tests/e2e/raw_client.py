"""A client without libmoe, which sends what it likes and reads only when it is told to."""

import socket
import struct
from pathlib import Path
from typing import Any

Message = dict[int, Any]


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def pack(message: Message) -> bytes:
    """Takes field numbers to integers and to messages."""
    out = b""
    for number, value in message.items():
        if isinstance(value, dict):
            inner = pack(value)
            out += varint(number << 3 | 2) + varint(len(inner)) + inner
        else:
            out += varint(number << 3) + varint(value)
    return out


def unpack(data: bytes) -> Message:
    """Gives field numbers to integers and to bytes, which may be a message in turn."""
    fields: Message = {}
    at = 0

    def integer() -> int:
        nonlocal at
        at += 1
        return data[at - 1] if data[at - 1] < 0x80 else data[at - 1] & 0x7F | integer() << 7

    while at < len(data):
        number, kind = divmod(integer(), 8)
        fields[number] = integer()
        if kind == 2:
            fields[number], at = data[at : at + fields[number]], at + fields[number]
    return fields


# Commands, and the fields of a reply, by the numbers of proto/moe.proto.
HELLO: Message = {2: {2: 1}}
OPEN_MODEL: Message = {3: {}}
QUERY_STATS: Message = {8: {1: 1}}
SUBSCRIBE_STATS: Message = {11: {1: 1, 2: 3_600_000}}
ID, ERROR, MODEL, RESOURCE, RESULT, DOCUMENT, SAMPLE = 1, 2, 4, 5, 8, 9, 11


def new_memfd(size: int) -> Message:
    return {4: {2: {1: size}}}


def submit(model: int, buffer: int, rows: int, deadline_us: int = 0) -> Message:
    """Runs layer 0 in place, in F32."""
    tensor = {1: buffer, 4: 1}
    return {7: {1: model, 3: 2, 4: rows, 6: tensor, 7: tensor, 16: deadline_us}}


class RawClient(socket.socket):
    def __init__(self, path: object) -> None:
        super().__init__(socket.AF_UNIX)
        self.connect(str(path))
        self.settimeout(60)
        self.last_id = 0

    @classmethod
    def greeted(cls, path: Path) -> "RawClient":
        client = cls(path)
        assert ERROR not in client.call(HELLO)
        return client

    def say(self, command: Message, times: int = 1) -> None:
        payloads = [pack({ID: self.last_id + 1 + i} | command) for i in range(times)]
        self.last_id += times
        self.sendall(b"".join(struct.pack("<II", len(payload), 0) + payload for payload in payloads))

    def take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = self.recv(size - len(data))
            if not piece:
                raise ConnectionResetError
            data += piece
        return data

    def hear(self) -> Message:
        return unpack(self.take(struct.unpack("<II", self.take(8))[0]))

    def call(self, command: Message) -> Message:
        self.say(command)
        return self.hear()


def refusal(reply: Message) -> tuple[int, str]:
    error = unpack(reply[ERROR])
    return error[1], error[2].decode()
