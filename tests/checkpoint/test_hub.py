"""Which snapshot of the Hugging Face cache a hub id stands for."""

import os

import pytest
from exported import make
from test_folders import moectl, write_shards


def snapshot(cache, digit, age, ref=None, weights=True):
    repository = cache / "models--org--name"
    folder = make().save(repository / "snapshots" / (digit * 40))
    if not weights:
        (folder / "model.safetensors").unlink()
    if ref:
        (repository / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / ref).write_text(folder.name)
    os.utime(folder, (1e9 - age, 1e9 - age))
    return folder


def test_the_newest_complete_snapshot_stands_in_for_one_without_weights(tmp_path):
    snapshot(tmp_path, "a", age=5)
    complete = snapshot(tmp_path, "b", age=4)
    write_shards(snapshot(tmp_path, "c", age=3), make(), {}, {"a": "absent.safetensors"})
    snapshot(tmp_path, "d", age=2, ref="pr/1")
    newest = snapshot(tmp_path, "e", age=1, ref="main", weights=False)

    _, path, message = moectl("inspect", "--path", "org/name", HF_HUB_CACHE=str(tmp_path))
    assert path == f"{complete}\n" and f"newest complete one is used: {complete.name}" in message
    assert moectl("inspect", "--path", f"org/name@{newest.name}", HF_HUB_CACHE=str(tmp_path)) == (0, f"{newest}\n", "")


@pytest.mark.parametrize("root", ["$SCRATCH/hub", "${SCRATCH}/hub"])
def test_variables_in_the_cache_s_path_are_expanded(root, tmp_path):
    folder = snapshot(tmp_path / "hub", "a", age=0, ref="main")
    assert moectl("inspect", "--path", "org/name", HF_HUB_CACHE=root, SCRATCH=str(tmp_path))[1] == f"{folder}\n"
