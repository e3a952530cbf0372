import functools
import os

import pytest

from convert import convert


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """A function that converts a conformance case."""

    @functools.cache
    def converted(case, outtype="f32", **options):
        folder = tmp_path_factory.mktemp(case)
        convert(case, folder / f"{case}.gguf", outtype, **options)
        return min(folder.iterdir())

    return converted


@pytest.fixture
def model(gguf):
    return gguf("mixtral_sharded")


@pytest.fixture
def socket(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("s") / "sock"
    monkeypatch.setenv("MOED_SOCKET", str(path))
    monkeypatch.delenv("MOED_ADMIN_SOCKET", raising=False)
    return path


@pytest.fixture
def gpu(tmp_path_factory):
    """A working folder in which llama.cpp finds the stand-in GPU, under a name that it looks for."""
    folder = tmp_path_factory.mktemp("gpu")
    (folder / "libggml-cuda.so").symlink_to(os.environ["STAND_IN_GPU"])
    return folder
