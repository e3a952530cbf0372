"""Each type through a real daemon, against float64 on the `gguf` package's decoding. $DEVICE is cpu or cuda."""

import json
import os

import numpy as np
import pytest

from check import check_layer, serve
from models import HALVES, TYPES, evaluate, experts_of, floats, inputs, qwen, read
from programs import synth

DEVICE = os.environ["DEVICE"]
TOLERANCE = 1e-4 if DEVICE == "cpu" else 1.5e-2
ROUTER = "blk.0.ffn_gate_inp.weight"
X = inputs(20, 512)

# Each has the format that the daemon should report, and the types of its tensors.
MODELS = {name: (name, experts_of(name)) for name in TYPES} | {
    "three": ("Q4_K+Q6_K+Q8_0", experts_of("Q4_K", "Q6_K", "Q8_0")),
    "two-floats": ("F16+BF16+Q5_1", experts_of("F16", "BF16", "Q5_1")),
    "float-gate": ("BF16+Q2_K", experts_of("BF16", "Q2_K", "BF16")),
    "float-up": ("IQ4_XS+F32+MXFP4", experts_of("IQ4_XS", "F32", "MXFP4")),
    "fused": ("Q5_K+Q3_K", {"gate_up_exps": "Q5_K", "down_exps": "Q3_K"}),
    "shared": (
        "Q4_K",
        experts_of("Q4_K") | experts_of("Q8_0", "Q5_0", "Q6_K", "shexp") | {"gate_inp_shexp": "Q4_1"},
    ),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    first = synth(tmp_path_factory.mktemp("first") / "model.gguf", "tiny")
    with serve(None, first, "--device", DEVICE, "--activations", "exact") as running:
        yield running


def load(daemon, path):
    """Serves the file in place of the last, and returns what the daemon says of its layers."""
    daemon.ctl("load", f"model={path}")
    return json.loads(daemon.ctl("models", "--json"))["models"][0]["layers"]


def test_the_router_takes_its_scale_from_the_file_even_if_the_family_has_none(daemon, tmp_path):
    model = qwen(experts_of("F32"))
    load(daemon, model.but({".expert_weights_scale": 2.0}).write(tmp_path / "m.gguf"))
    want = evaluate(model, X)
    want |= {field: 2 * want[field] for field in ("output", "expert_weights")}
    assert check_layer(daemon, 0, want, []) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_a_layer_matches_and_is_batch_invariant(daemon, tmp_path, name):
    form, types = MODELS[name]
    model = qwen(types)
    assert load(daemon, model.write(tmp_path / "m.gguf"))[0]["format"] == form
    assert check_layer(daemon, 0, evaluate(model, X), []) < TOLERANCE


@pytest.mark.parametrize("name", HALVES)
def test_a_quantized_router_is_decoded_exactly(daemon, tmp_path, name):
    model = qwen(experts_of("F16") | {"gate_inp": name}, width=32)
    decoded = model.but(tensors={ROUTER: floats(model.tensors[ROUTER].values())})
    weights = []
    for each in (model, decoded):
        load(daemon, each.write(tmp_path / f"{len(weights)}.gguf"))
        weights.append(daemon.run(0, {"input": X[:4].astype("float32")})["expert_weights"])
    assert np.array_equal(*weights)


@pytest.mark.parametrize("form", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "MXFP4"])
def test_the_weights_take_about_their_size_on_disk(daemon, tmp_path, form):
    path = synth(tmp_path / "m.gguf", "qwen3_moe:1024,512,4,2", "--layers", 2, "--format", form)
    on_disk = sum(tensor.data.nbytes for name, tensor in read(path).tensors.items() if "_exps." in name)
    assert sum(layer["weight_bytes"] for layer in load(daemon, path)) == pytest.approx(on_disk, rel=0.1)
