import pytest

from programs import synth


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("models") / "tiny", "tiny", "--layers", 3)


@pytest.fixture
def socket(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("s") / "sock"
    monkeypatch.setenv("MOED_SOCKET", str(path))
    monkeypatch.delenv("MOED_ADMIN_SOCKET", raising=False)
    return path
