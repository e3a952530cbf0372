"""moectl placement on recorded counts, and the file that it prints as moed --check-config reads it."""

import json

import numpy as np
import pytest

from programs import MOECTL, MOED, run


def place(folder, counts, *flags, **keys):
    layer = {"layer": 2, "tokens": 1, "expert_counts": [int(count) for count in counts]} | keys
    (folder / "stats").write_text(json.dumps({"models": [{"name": "tiny", "layers": [layer]}]}))
    return json.loads(run(MOECTL, "placement", "--stats", folder / "stats", *flags))


def zipf_counts(experts, top_k):
    """Of tokens that each choose distinct experts."""
    random = np.random.default_rng(0)
    keys = random.gumbel(size=(20000, experts)) - np.log(1 + random.permutation(experts))
    return np.bincount(np.argsort(-keys)[:, :top_k].ravel(), minlength=experts)


@pytest.mark.parametrize(("experts", "top_k", "groups"), [(128, 8, 2), (128, 8, 8), (256, 8, 8), (32, 4, 3), (8, 2, 2)])
def test_the_busiest_group_comes_within_a_tenth_of_the_mean(tmp_path, experts, top_k, groups):
    counts = zipf_counts(experts, top_k)
    owners = place(tmp_path, counts, "--groups", groups)["layers"][0]["expert_groups"]
    assert np.bincount(owners, counts).max() < 1.1 * counts.sum() / groups
    assert np.bincount(owners).max() <= np.ceil(1.25 * experts / groups)


def test_room_limits_a_group_and_unused_experts_are_spread(tmp_path):
    for counts in ([0] * 8, [100] + [0] * 7):
        assert (
            np.bincount(place(tmp_path, counts, "--groups", 4, "--spare", 0)["layers"][0]["expert_groups"]).tolist()
            == [2] * 4
        )
    assert "give --groups" in run(MOECTL, "placement", "--stats", tmp_path / "stats", status=1)
    assert "no expert counts for m" in run(
        MOECTL, "placement", "--stats", tmp_path / "stats", "--groups", 2, "--model", "m", status=1
    )


def test_identity_experts_are_not_placed(tmp_path):
    placement = place(tmp_path, [3, 1, 1, 1, 90, 90], "--groups", 2, "--spare", 100, identity_experts=2)
    assert placement["layers"][0]["expert_groups"] == [0, 1, 1, 1]


def check(model, path, status):
    return run(MOED, "--check-config", "--model", model, "--parallel", "expert", "--placement", path, status=status)


ENTRY = {"model": "tiny", "layer": 2, "expert_groups": [0, 1] * 4}
VERSION_1 = {"version": 1, "groups": 2, "layers": [ENTRY]}


def test_version_1_is_written_and_read(model, tmp_path):
    assert place(tmp_path, [1] * 8, "--groups", 2) == VERSION_1
    (tmp_path / "file").write_text("\ufeff" + json.dumps(VERSION_1, indent=1).replace("\n", "\r\n"))
    assert "no problem found" in check(model, tmp_path / "file", 0)


# Every JSON file, config.json too, goes through the same parser.
@pytest.mark.parametrize(
    "value", ["NaN", "-Infinity", "9" * 40, '"\\ud800"', '{"": 1, "": 2}', "[" * 31 + "1" + "]" * 31]
)
def test_a_key_that_is_not_read_may_hold_any_value(model, tmp_path, value):
    (tmp_path / "file").write_text(json.dumps(VERSION_1 | {"note": None}).replace("null", value) + "\n\n")
    assert "no problem found" in check(model, tmp_path / "file", 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "file: it has version 2"),
        ({"groups": 0}, "groups is 0, but must be an integer from 1 to"),
        ({"layers": {}}, "layers is {}, but must be a JSON array"),
        ({"layers": [None]}, "layers[0]: model is missing"),
        ({"layers": [ENTRY, ENTRY]}, "layers[1]: layer 2 is placed twice"),
        *(({"layers": [ENTRY | {"expert_groups": [0, bad]}]}, "expert 1 is in group") for bad in (2, -1, 0.5, None)),
        (
            {"layers": [ENTRY | {"expert_groups": [0] * 7}]},
            "layer 2: --placement has 7 experts for it, and the model has 8",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(model, tmp_path, change, cause):
    (tmp_path / "file").write_text(json.dumps(VERSION_1 | change))
    assert cause in check(model, tmp_path / "file", 1)
