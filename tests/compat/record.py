#!/usr/bin/env python3
"""Record the fixtures of a release, from its own programs, into a folder named after its version.

    record.py PREFIX SOURCE

PREFIX is where the release is installed, and SOURCE is its checkout. The fixtures are never edited afterwards.
"""

from __future__ import annotations

import os
import re
import select
import socket
import sys
import tempfile
from pathlib import Path

import wire
from surface import CASE, SURFACES, Build, run

# Only frames are recorded. Each side gets a buffer of zeros in place of the other's, here and in a replay.
SESSION = """
import contextlib, numpy as np, moed
client = moed.connect(name="recorded")
model = client.model()
adapter, number = model.adapter("a"), min(model.layers)
x = np.zeros((6, model.layers[number].hidden), "float32")
logits = np.zeros((2, model.layers[number].experts), "float32")
model.submit_experts(number, x[:2], np.zeros((2, 1), "int32"), x[:2, :1], logits=logits, report=True).result()
model.submit_layer(number, x[:2], report=True, load_balance_alpha=0.5, adapter={range(1, 2): adapter}).result()
model.layer(number, x, priority=moed.Priority.LOW, deadline=60, dtype="float16")
model.route(number, x[:1])
for opener in (client.model, model.adapter):
    with contextlib.suppress(moed.NotFoundError):
        opener("other")
samples = client.subscribe("models", 3600)
next(samples)
samples.close()
client.models()
"""


def record_wire(build: Build) -> list[wire.Conversation]:
    conversations: list[wire.Conversation] = []

    def relay(client: socket.socket) -> None:
        frames: wire.Conversation = []
        conversations.append(frames)
        with wire.connect(Path(f"{path}.admin")) as daemon:
            while True:
                sender = select.select([daemon, client], [], [])[0][0]
                frame = wire.receive(sender)
                if not frame:
                    return
                frames.append((">" if sender is client else "<", frame))
                wire.send(daemon if sender is client else client, frame)

    with build.serving() as path, tempfile.TemporaryDirectory() as folder, wire.listening(Path(folder, "relay"), relay):
        Path(folder, "client").mkdir()
        Path(folder, "client/libmoe.so").symlink_to(build.library)
        environment = {"MOED_SOCKET": f"{folder}/relay", "MOED_ADMIN_SOCKET": f"{folder}/relay", "MOED_BUILD": folder}
        environment |= {"PYTHONPATH": str(build.source / "client/python/src")}
        run(sys.executable, "-B", "-c", SESSION, env=os.environ | environment)
        for words in (["load", "--adapter", f"b={CASE.name}/adapter"], ["unload", "--adapter", "b"], ["reload"]):
            run(build.moectl, *words, env=os.environ | environment)
    return conversations


def record_configs(build: Build, folder: Path) -> None:
    """Turns on every option of the example file, in two files since some exclude others."""
    example = (build.source / "systemd/moed.conf").read_text()
    options = dict(re.findall(r"^#([a-z][\w-]*) = (.*)", example, re.MULTILINE))
    options |= {"model": "m=model", "adapter": "a=adapter", "layers": "0-1", "place": "0=cpu,rest=cpu"}
    options |= {"cpu-kernels": "portable", "socket-group": "root", "placement": "placement.json"}
    of_ranks = {"parallel": "expert"} | {key: options.pop(key) for key in ("tensor-ranks", "placement")}
    for name, chosen in {"moed.conf": options, "ranks.conf": {"model": options["model"]} | of_ranks}.items():
        (folder / name).write_text("".join(f"{key} = {value}\n" for key, value in chosen.items()))
        build.check_config(folder / name)


def record_placement(build: Build) -> str:
    with build.serving() as path:
        run(build.moectl, "--socket", path, "bench", "--seconds", 0.05)
        return run(build.moectl, "--socket", path, "placement", "--groups", 2)


def main(prefix: Path, source: Path) -> None:
    build = Build(prefix / "bin/moed", prefix / "bin/moectl", next(prefix.rglob("libmoe.so")), source)
    folder = Path(__file__).resolve().with_name(run(build.moed, "--version").split()[1])
    folder.mkdir()
    for name, surface in SURFACES.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(surface(build)))))
    wire.write_recording(folder / "wire.txt", record_wire(build))
    (folder / "placement.json").write_text(record_placement(build))
    record_configs(build, folder)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
