"""Which snapshot of the Hugging Face cache a hub id stands for."""

import hashlib
import itertools
import json
import os
import subprocess

import pytest

NAME = "org/name"
INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}})
TOKENIZER = {"tokenizer.json": "{}"}
CONFIG = {"config.json": "{}"}


def model(weights):
    return CONFIG | {"model.safetensors": weights}


def sharded(weights):
    return CONFIG | {"model.safetensors.index.json": INDEX, "1.safetensors": "common", "2.safetensors": weights}


def adapter(weights):
    return {"adapter_config.json": "{}", "adapter_model.safetensors": weights}


def gguf(weights):
    return {"Q8_0/m-Q8_0-00001-of-00002.gguf": "common", "Q8_0/m-Q8_0-00002-of-00002.gguf": weights}


def blob_of(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Cache:
    """Writes what huggingface_hub does, in the same order, with a second between any two files."""

    def __init__(self, root):
        self.root = root
        self.repository = root / "models--org--name"
        self.clock = itertools.count(10**9)

    def stamp(self, *paths):
        for path in paths:
            os.utime(path, (0, next(self.clock)), follow_symlinks=False)

    def write(self, name, text):
        path = self.repository / name
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            self.stamp(path)
        return path

    def fetch(self, ref, files, commit=None):
        """Downloads files of a commit, by default a new one. Without a ref, they are asked for by the commit's hash."""
        commit = commit or blob_of(str(next(self.clock)))[:40]
        if ref:
            self.write(f"refs/{ref}", commit)
        for name, text in files.items():
            link = self.repository / "snapshots" / commit / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(self.write(f"blobs/{blob_of(text)}", text), link.parent))
            self.stamp(link, link.parent)
        return commit

    def list_tree(self, commit, files):
        entries = {
            name: {"blob_id": blob_of(text)}
            if name.endswith(".json")
            else {"blob_id": "0", "lfs_sha256": blob_of(text)}
            for name, text in files.items()
        }
        self.write(f"trees/{commit}.json", json.dumps({"format_version": 1, "files": entries}))

    def inspect(self, *words, **variables):
        environment = os.environ | {"HF_HUB_CACHE": str(self.root), "LLAMA_CACHE": ""} | variables
        command = [os.environ["MOECTL"], "inspect", *words]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    def taken(self, name=NAME, **variables):
        """Returns the commit that an id stands for, and the warning."""
        done = self.inspect("--path", name, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.split("/snapshots/")[1][:40], done.stderr

    def refusal(self, name=NAME):
        done = self.inspect(name)
        assert done.returncode == 1
        return done.stderr


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "hub")


every_kind = pytest.mark.parametrize(
    ("kind", "name"),
    [
        (model, NAME),
        (sharded, NAME),
        (adapter, NAME),
        (gguf, NAME),
        (gguf, f"{NAME}:Q8_0"),
        (gguf, f"{NAME}/Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)


# ---- Finding the cache ----


@pytest.mark.parametrize("root", ["$SCRATCH/hub", "${SCRATCH}/hub"])
def test_variables_in_the_cache_s_path_are_expanded(cache, root, tmp_path):
    commit = cache.fetch("main", model("a"))
    assert cache.taken(HF_HUB_CACHE=root, SCRATCH=str(tmp_path)) == (commit, "")


def test_the_cache_of_llama_cpp_warns_too(cache, tmp_path):
    commit = cache.fetch("main", gguf("a"))
    cache.fetch("main", TOKENIZER)
    taken, warning = cache.taken(HF_HUB_CACHE=str(tmp_path / "none"), LLAMA_CACHE=str(cache.root))
    assert taken == commit and commit in warning


# ---- A branch that has moved ----


@every_kind
def test_a_complete_snapshot_is_taken_in_silence(cache, kind, name):
    commit = cache.fetch("main", kind("a"))
    cache.fetch(None, kind("b"))
    assert cache.taken(name) == (commit, "")


@every_kind
@pytest.mark.parametrize("revision", ["", "@main"])
def test_the_newest_weights_stand_in_and_the_others_are_listed(cache, kind, name, revision):
    old, same, newest = (cache.fetch("main", kind(weights)) for weights in "abb")
    cache.fetch("main", dict(list(kind("c").items())[:-1]))
    cache.fetch(None, TOKENIZER, old)
    cache.fetch("main", TOKENIZER)

    taken, warning = cache.taken(name + revision)
    assert taken == newest and f"newest complete one is used: {newest}" in warning
    assert warning.endswith(f"{name}@COMMIT: {old}\n") and same not in warning
    assert cache.taken(f"{name}@{old}") == (old, "")


def test_a_ref_may_move_without_a_snapshot(cache):
    """Asking for a file that the repository does not have is enough to move it."""
    commit = cache.fetch("main", model("a"))
    cache.fetch("main", {})
    assert cache.taken()[0] == commit


def test_a_snapshot_whose_blob_was_deleted_is_passed_over(cache):
    commit, _ = (cache.fetch("main", model(weights)) for weights in "ab")
    (cache.repository / "blobs" / blob_of("b")).unlink()
    cache.fetch("main", TOKENIZER)
    assert cache.taken()[0] == commit


def test_the_config_may_name_the_weights(cache):
    commit = cache.fetch("main", {"config.json": '{"transformers_weights": "own.safetensors"}', "own.safetensors": "a"})
    assert cache.taken() == (commit, "")
    cache.fetch("main", TOKENIZER)
    assert cache.taken()[0] == commit


@pytest.mark.parametrize("main_is_cached", [False, True])
def test_another_branch_gets_its_own_weights(cache, main_is_cached):
    if main_is_cached:
        cache.fetch("main", model("a"))
    commit = cache.fetch("gptq/4bit", model("b"))
    cache.fetch("gptq/4bit", TOKENIZER)
    taken, warning = cache.taken(f"{NAME}@gptq/4bit")
    assert taken == commit and commit in warning


# ---- The weights of other branches ----


@every_kind
@pytest.mark.parametrize("ref", ["base", "refs/pr/1", "user/topic/try/2", "v2.0"])
def test_the_weights_of_another_ref_are_never_taken(cache, kind, name, ref):
    commit = cache.fetch("main", kind("a"))
    other = cache.fetch(ref, kind("b"))
    cache.fetch("main", TOKENIZER)
    taken, warning = cache.taken(name)
    assert taken == commit and other not in warning


@pytest.mark.parametrize("ref", ["base", "refs/pr/1", "v2.0"])
def test_they_are_offered_if_there_are_no_others(cache, ref):
    other = cache.fetch(ref, model("b"))
    cache.fetch("main", TOKENIZER)
    assert f"{NAME}@COMMIT: {other} ({ref}); to download it, run `hf download {NAME}`" in cache.refusal()


def test_a_version_tag_that_came_later_does_not_own_the_weights(cache):
    commit = cache.fetch("main", model("a"))
    cache.fetch("v1.0", TOKENIZER, commit)
    cache.fetch("step1000", TOKENIZER, cache.fetch(None, model("b")))
    cache.write("refs/main.0123abcd.tmp", commit)
    cache.fetch("main", TOKENIZER)
    assert cache.taken()[0] == commit


def test_weights_that_came_after_the_branch_moved_are_not_its_own(cache):
    commit = cache.fetch("main", model("a"))
    cache.fetch("main", TOKENIZER)
    pinned = cache.fetch(None, model("b"))
    taken, warning = cache.taken()
    assert taken == commit and pinned in warning


def test_the_config_tells_branches_apart(cache):
    commit = cache.fetch("main", model("a"))
    cache.fetch(None, model("b") | {"config.json": '{"bits": 4}'})
    cache.fetch("main", CONFIG)
    assert cache.taken()[0] == commit


@every_kind
@pytest.mark.parametrize("ref", ["main", "base"])
def test_the_list_of_a_commit_s_files_settles_it(cache, kind, name, ref):
    commit = cache.fetch(ref, kind("a"))
    other = cache.fetch(None, kind("b"))
    cache.list_tree(cache.fetch("main", TOKENIZER), kind("a"))
    taken, warning = cache.taken(name)
    assert taken == commit and "the same weights" in warning and other not in warning


def test_the_same_weights_under_another_branch_s_config_are_not_taken(cache):
    other = cache.fetch("long", model("a") | {"config.json": '{"num_experts_per_tok": 4}'})
    cache.list_tree(cache.fetch("main", TOKENIZER), model("a"))
    assert f"{other} (long)" in cache.refusal()


@every_kind
def test_two_branches_that_have_both_moved_are_not_guessed_at(cache, kind, name):
    first, second = cache.fetch("main", kind("a")), cache.fetch("base", kind("b"))
    for ref in "main", "base":
        cache.fetch(ref, TOKENIZER)
    for revision in "", "@base":
        assert f"{name}@COMMIT: {second}, {first}; to download it" in cache.refusal(name + revision)


def test_main_does_not_get_what_another_branch_left_behind(cache):
    commit = cache.fetch("main", model("a"))
    left, _ = (cache.fetch("base", model("b")) for _ in range(2))
    cache.fetch("main", TOKENIZER)
    assert f"@COMMIT: {left}, {commit}; to download it" in cache.refusal()


def test_two_branches_with_the_same_weights_are_not_in_conflict(cache):
    commits = [cache.fetch(ref, model("a")) for ref in ("main", "base")]
    for ref in "main", "base":
        cache.fetch(ref, TOKENIZER)
    taken, warning = cache.taken()
    assert taken in commits and "@COMMIT" not in warning


def test_another_branch_does_not_get_what_main_left_behind(cache):
    old, new = (cache.fetch("main", model(weights)) for weights in "ab")
    cache.fetch("gptq", TOKENIZER)
    assert f"{old}, {new} (main); to download it, run `hf download {NAME} --revision gptq`" in cache.refusal(
        f"{NAME}@gptq"
    )


def test_a_long_list_leaves_room_for_the_advice(cache):
    for step in range(9):
        cache.fetch(f"step{step}", model(str(step)))
    cache.fetch("main", TOKENIZER)
    assert cache.refusal().endswith(f"(step6), and 6 more; to download it, run `hf download {NAME}`\n")


# ---- Nothing that could stand in ----


@pytest.mark.parametrize("length", [7, 40])
def test_a_commit_stands_only_for_itself(cache, length):
    cache.fetch(None, model("a"))
    commit = "c0" * 20
    cache.fetch(commit[:length] if length < 40 else None, TOKENIZER, commit)
    assert f"lacks weights; to download it, run `hf download {NAME} --revision c0" in cache.refusal(
        f"{NAME}@{commit[:length]}"
    )


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        (CONFIG | TOKENIZER, "weights"),
        ({"adapter_config.json": "{}"}, "weights"),
        ({"model.safetensors": "a"}, "config.json"),
        ({"adapter_model.safetensors": "a"}, "adapter_config.json"),
        (CONFIG | {"model.safetensors.index.json": INDEX, "1.safetensors": "a"}, "2.safetensors"),
        ({"m-00001-of-00002.gguf": "a"}, "m-00002-of-00002.gguf"),
    ],
)
def test_a_partial_download_gets_the_command_that_completes_it(cache, files, missing):
    cache.fetch("main", files)
    assert f"lacks {missing}; to download it, run `hf download {NAME}`" in cache.refusal()


@pytest.mark.parametrize("files", [{"pytorch_model.bin": "a"}, {"model.safetensors.index.json": "{"}])
def test_weights_that_cannot_be_read_are_left_for_the_loader_to_explain(cache, files):
    commit = cache.fetch("main", CONFIG | files)
    assert cache.taken() == (commit, "")
