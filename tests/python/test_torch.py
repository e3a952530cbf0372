"""torch tensors and the custom operator."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import moed
from moed.torch import Experts

X = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(12).reshape(6, 2) % 8
WEIGHTS = torch.linspace(0.1, 1, 12).reshape(6, 2)


def assert_same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def test_tensors_give_what_arrays_give(model):
    want = torch.from_numpy(model.experts(0, X.numpy(), IDS.numpy(), WEIGHTS.numpy()))
    assert_same(model.experts(0, X, IDS, WEIGHTS), want)
    assert_same(model.submit_experts(0, X.T.contiguous().T, IDS.int(), WEIGHTS).result(), want)
    assert_same(model.layer(0, X.view(2, 3, 64)), torch.from_numpy(model.layer(0, X.numpy())).view(2, 3, 64))
    assert_same(model.route(0, X), tuple(map(torch.from_numpy, model.route(0, X.numpy()))))
    assert model.layer(0, X[:0]).shape == (0, 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(model, dtype):
    x = X.to(dtype)
    assert model.layer(0, x).dtype == dtype
    assert_same(model.layer(0, x), model.layer(0, x, dtype=torch.float32).to(dtype))
    assert_close(model.layer(0, x).float(), model.layer(0, x.float()), atol=0.05, rtol=0.02)


def test_fp8(model):
    codes = (X / 0.125).to(torch.float8_e4m3fn)
    y = model.layer(0, codes, x_scale=0.125, dtype=torch.float32)
    assert_close(y, model.layer(0, codes.float() * 0.125), atol=0.05, rtol=0.02)
    assert_same(model.layer(0, codes, x_scale=0.125, y_scale=0.25).float(), (y / 0.25).to(codes.dtype).float())
    with pytest.raises(moed.InvalidError, match="scale"):
        model.layer(0, codes)


def test_libraries_and_devices_do_not_mix(model):
    with pytest.raises(TypeError, match="x is a torch tensor"):
        model.experts(0, X, IDS.numpy())
    with pytest.raises(TypeError, match="x is a NumPy array"):
        model.experts(0, X.numpy(), IDS)
    with pytest.raises(moed.UnsupportedError, match="meta"):
        model.layer(0, X.to("meta"))


def test_inference_mode_comes_and_goes(model):
    with torch.inference_mode():
        want = model.layer(0, X)
    assert_same(model.layer(0, X), want)


def test_the_operator_is_well_formed_and_may_be_in_cuda_graphs(model):
    experts = Experts(model, 0)
    torch.library.opcheck(torch.ops.moed.experts, (X, IDS, WEIGHTS, experts._key))
    assert torch.Tag.cudagraph_unsafe not in torch.ops.moed.experts.default.tags


def test_a_trace_on_cuda_differs_by_the_options(model):
    """Otherwise torch.compile would replay a CUDA graph with those that it had at first."""
    experts = Experts(model, 0)

    def traced(device):
        with FakeTensorMode():
            inputs = torch.empty(X.shape, device=device), torch.empty(IDS.shape, dtype=IDS.dtype, device=device)
            return make_fx(lambda x, ids: experts(x, ids))(*inputs).code

    before = traced("cpu"), traced("cuda")
    experts.priority = moed.Priority.HIGH
    assert (traced("cpu"), traced("cuda") != before[1]) == (before[0], True)
    experts.priority = moed.Priority.NORMAL
    assert traced("cuda") == before[1]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_makes_one_graph(model, backend):
    first, second = Experts(model, 0), Experts(model, 1)
    compiled = torch.compile(lambda x, ids: second(first(x, ids), ids), fullgraph=True, dynamic=True, backend=backend)
    for rows in (6, 4):
        x, ids = X[:rows], IDS[:rows]
        assert_same(compiled(x, ids), model.experts(1, model.experts(0, x, ids), ids))


@pytest.mark.parametrize("how", ["client", "module", "compiled"])
@pytest.mark.parametrize("learner", [0, 2])
def test_forward_works_and_backward_fails(model, how, learner):
    experts = Experts(model, 0)
    call = {
        "client": lambda *inputs: model.experts(0, *inputs),
        "module": experts,
        "compiled": torch.compile(experts, fullgraph=True, backend="aot_eager"),
    }[how]
    inputs = [X.clone(), IDS, WEIGHTS.clone()]
    inputs[learner].requires_grad_()
    y = call(*inputs)
    y += 0
    assert_same(y.detach(), model.experts(0, X, IDS, WEIGHTS))
    with pytest.raises(RuntimeError, match="moed serves inference only"):
        y.sum().backward()


def test_a_copy_of_a_module_is_its_own(model):
    original = Experts(model, 0)
    twin = copy.deepcopy(original)
    original.layer = 1
    assert_same(twin(X, IDS), model.experts(0, X, IDS))


@pytest.mark.parametrize("compiled", [False, True])
def test_logits_give_the_statistics_their_losses(model, compiled):
    experts = Experts(model, 0)
    call = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts
    logits = torch.randn(6, 8, requires_grad=True)
    want = experts(X, IDS, WEIGHTS)
    assert model.client.stats()["models"][0]["layers"][0]["z_loss"] is None
    got = call(X, IDS, WEIGHTS, logits=logits)
    assert_same(got, want)
    assert not got.requires_grad
    layer = model.client.stats()["models"][0]["layers"][0]
    assert layer["scored_tokens"] == 6
    assert layer["z_loss"] == pytest.approx(logits.logsumexp(-1).square().mean().item(), rel=1e-5)
