"""Requests that fill a batch, on the family whose norms need the most scratch memory."""

import numpy as np
import pytest

from programs import MOECTL, layer_output, run, serving, synth


# The second has the rows of gemma-4-26b, with fewer and narrower experts.
@pytest.mark.parametrize(("shape", "rows"), [("1024,16,8,2", 4096), ("2816,64,8,2", 512)])
def test_a_full_batch_gives_the_bits_of_small_ones(socket, tmp_path, shape, rows):
    model = synth(tmp_path / "model", f"gemma4:{shape}")
    x = np.random.default_rng(0).standard_normal((rows, int(shape.split(",")[0]))).astype("float32")
    with serving(socket, "--model", model, "--max-batch-tokens", rows) as daemon:
        full = layer_output(tmp_path, x)
        assert np.isfinite(full).all()
        for part in (slice(3), slice(-3, None)):
            assert np.array_equal(layer_output(tmp_path, x[part]), full[part])
    assert daemon.returncode == 0


def test_the_plan_refuses_a_batch_limit_that_a_load_would(tmp_path):
    model = synth(tmp_path / "model", "qwen3_moe:2048,8,8,8")
    assert "but the limit is" in run(MOECTL, "inspect", model, "--plan", "--max-batch-tokens", 1 << 24, status=1)
