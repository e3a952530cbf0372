"""However a derivative through the experts is asked for, the answer is an error and never a wrong number."""

import pytest
import torch
from torch.autograd import forward_ad

from moed.torch import Experts

X = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(12).reshape(6, 2) % 8
WEIGHTS = torch.linspace(0.1, 1, 12).reshape(6, 2)


class Subclass(torch.Tensor):
    """Takes the way through the operator."""


@pytest.fixture(params=["experts", "weights", "layer", "route", "future", "module", "subclass", "compiled"])
def case(request, model):
    """A function that adds its argument to what the daemon gives, as a residual stream does; and that argument."""
    experts = Experts(model, 0)
    torch.compiler.reset()
    compiled = torch.compile(experts, backend="aot_eager")
    return {
        "experts": (lambda x: x + model.experts(0, x, IDS), X),
        "weights": (lambda w: w.sum() + model.experts(0, X, IDS, w), WEIGHTS),
        "layer": (lambda x: x + model.layer(0, x), X),
        "route": (lambda x: x[:, :2] + model.route(0, x)[1], X),
        "future": (lambda x: x + model.submit_layer(0, x).result(), X),
        "module": (lambda x: x + experts(x, IDS), X),
        "subclass": (lambda x: x + experts(x.as_subclass(Subclass), IDS), X),
        "compiled": (lambda x: x + compiled(x, IDS), X),
    }[request.param]


def with_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


def with_jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))


def test_forward_mode_is_refused(case):
    function, x = case
    for mode in (torch.no_grad, torch.enable_grad):
        for differentiate in (with_dual, with_jvp, lambda function, x: torch.func.jacfwd(function)(x)):
            with mode(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
                differentiate(function, x)


def test_an_input_without_a_tangent_needs_no_derivative(model):
    want = model.layer(0, X)
    head = with_dual(lambda w: forward_ad.unpack_dual(model.layer(0, X) * w).tangent, torch.zeros(64))
    assert torch.equal(head, want)


def test_a_tangent_is_not_hidden_by_an_inner_transform(model):
    def gradient(x):
        return torch.func.grad(lambda w: ((x + model.layer(0, x * 1)) @ w).sum())(torch.ones(64))

    with pytest.raises(RuntimeError, match="inference only"):
        with_jvp(gradient, X)


def test_a_compiled_jvp_is_refused(model):
    experts = Experts(model, 0)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.compile(lambda x: with_jvp(lambda x: x + experts(x, IDS), x), backend="aot_eager")(X)


def test_the_operator_refuses_forward_mode_though_it_sees_no_tangent(model):
    """That is how Inductor calls it."""
    experts = Experts(model, 0)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.ops.moed.experts(X, IDS, None, experts._key)


def test_reverse_transforms_are_refused(case):
    function, x = case
    for transform in (torch.func.grad, torch.func.hessian):
        with pytest.raises(RuntimeError, match="inference only"):
            transform(lambda x: function(x).sum())(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_backward_is_refused_wherever_a_result_was_taken(model, mode):
    x = X.clone().requires_grad_()
    future = model.submit_layer(0, x)
    with mode():
        y = future.result()
    with pytest.raises(RuntimeError, match="no backward pass") as caught:
        (x + y).sum().backward()
    assert "detach" not in str(caught.value)
