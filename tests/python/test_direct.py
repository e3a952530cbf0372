"""Calls that run in this process."""

import multiprocessing
import os

import numpy as np
import pytest
import torch

import moed
from moed import _tensors
from moed.torch import Experts
from support import Daemon, synth

X = torch.randn(24, 512, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(96).reshape(24, 4) % 16


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """One call of this is enough work for several threads."""
    return synth(tmp_path_factory.mktemp("models") / "larger", "qwen3_moe:512,256,16,4")


@pytest.fixture
def daemon(larger, monkeypatch):
    monkeypatch.setenv("MOED_DIRECT", "always")
    with Daemon("--model", larger, "--direct", "cpu") as running:
        yield running


def direct_calls(model):
    return model.client.stats()["requests_direct"]


def test_blocking_calls_run_here_with_the_daemons_bits(model):
    assert moed.Feature.DIRECT_CPU in model.client.daemon().features
    assert np.array_equal(model.layer(0, X.numpy()), model.submit_layer(0, X.numpy()).result())
    assert torch.equal(Experts(model, 1)(X.bfloat16(), IDS), model.submit_experts(1, X.bfloat16(), IDS).result())
    assert direct_calls(model) == 2
    with pytest.raises(moed.InvalidError, match="names expert 16"):
        model.experts(0, X, IDS + 1)


def test_torchs_threads_run_the_call(model):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        torch.ones(1 << 20).sin()  # This starts its threads.
        expected = model.submit_layer(0, X).result()
        threads = set(os.listdir("/proc/self/task"))
        assert torch.equal(model.layer(0, X), expected)
        assert set(os.listdir("/proc/self/task")) <= threads
        assert direct_calls(model) == 1
    finally:
        torch.set_num_threads(before)


def test_a_forked_child_uses_none_of_the_parents_threads(model, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    expected = model.layer(0, X)

    def child():
        assert _tensors._CPU.threads() == (2, None)
        assert torch.equal(model.layer(0, X), expected)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert direct_calls(model) == 2


def test_calls_go_on_directly_after_a_restart(model, daemon):
    expected = model.layer(0, X)
    daemon.stop()
    daemon.start()
    assert torch.equal(model.layer(0, X), expected)
    assert direct_calls(model) == 1
