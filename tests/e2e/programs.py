"""Runs moed and moectl, which Meson names in the environment, and edits the files that they take."""

import json
import os
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOED, MOECTL = os.environ["MOED"], os.environ["MOECTL"]
BUILD = Path(os.environ["BUILD"]).resolve()
ROOT = Path(__file__).parents[2]

# For the stand-in CUDA driver, in a build that has one.
STAND_IN = {"LD_LIBRARY_PATH": str(BUILD / "tests/gpusim")} if (BUILD / "tests/gpusim/libcuda.so.1").exists() else None

# Types that NumPy lacks are held as their bits, in types that no served tensor has.
DTYPES = {"F32": "float32", "F16": "float16", "I32": "int32", "I64": "int64", "U8": "uint8", "I8": "int8"}
DTYPES |= {"BF16": "uint16", "F8_E4M3": "V1"}

Tensors = dict[str, NDArray[Any]]


def run(*words: object, status: int = 0, **options: Any) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stderr
    return str(done.stdout if status == 0 else done.stderr)


def save(path: Path, tensors: Tensors) -> None:
    names = {np.dtype(numpy): name for name, numpy in DTYPES.items()}
    header, data = {}, b""
    for name, a in tensors.items():
        header[name] = {"dtype": names[a.dtype], "shape": a.shape, "data_offsets": [len(data), len(data) + a.nbytes]}
        data += a.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def load(path: Path) -> Tensors:
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    return {
        name: np.frombuffer(raw[start:][slice(*info["data_offsets"])], DTYPES[info["dtype"]]).reshape(info["shape"])
        for name, info in json.loads(raw[8:start]).items()
        if name != "__metadata__"
    }


@contextmanager
def serving(
    socket: Path, *flags: object, prefix: Sequence[str] = (), **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """`prefix` is a command that sets something up and then becomes the daemon."""
    words = [*prefix, MOED, "--device", "cpu", "--socket", str(socket), *map(str, flags)]
    with subprocess.Popen(words, **options) as daemon:
        try:
            run(MOECTL, "--socket", socket, "wait")
            yield daemon
        finally:
            daemon.terminate()


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def synth(folder: Path, shape: str, *flags: object) -> Path:
    run(MOECTL, "synth", "--shape", shape, *flags, folder)
    return folder


def configure(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def layer_output(folder: Path, x: NDArray[Any], *flags: object) -> NDArray[Any]:
    """Of layer 0, from the daemon at $MOED_SOCKET."""
    save(folder / "in", {"input": x})
    run(MOECTL, "run", "--layer", 0, *flags, folder / "in", folder / "out")
    return load(folder / "out")["output"]


def relative(got: NDArray[Any], want: NDArray[Any]) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
