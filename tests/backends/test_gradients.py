"""A gradient is never silently zero."""

from collections import OrderedDict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mbgpu
from mbgpu.simulate import linked_compositions
from tests.calls import CALLS
from tests.transforms import check_gradients, check_tracing

torch = pytest.importorskip("torch")
DIFFERENTIABLE = ("gsvd", "adapted gsvd", "gsvdvals", "clr", "sca", "pls")


@pytest.mark.parametrize("name", [name for name in CALLS if name not in DIFFERENTIABLE])
def test_backward_through_non_differentiable_function_raises(name):
    function, arrays = CALLS[name](0)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    result = function(*tensors)[0]
    with pytest.raises(NotImplementedError, match=r"no gradients.*detach"):
        (result.sum() + tensors[0].sum()).backward()
    with torch.no_grad():
        assert_array_equal(function(*tensors)[0].numpy(), mbgpu.to_numpy(result))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: mbgpu.hogsvd([x, y], 2, shared="rows").shared,
        lambda x, y: mbgpu.asarray(x, "torch"),
        lambda x, y: mbgpu.gsvd(x[:, :3], y).square().u1,
        lambda x, y: mbgpu.sca([x.to_sparse(), y.to_sparse()], 2, shared="rows").specific[1],
        lambda x, y: mbgpu.SCA(2).fit_transform([x, y]),
        lambda x, y: mbgpu.SCA(2).fit([x, y]).inverse_transform(x[:, :2])[0],
        lambda x, y: mbgpu.CompositionalPLS(2).fit(x, y).predict(x),
        lambda x, y: mbgpu.CompositionalPLS(2).fit(x, y).transform(x),
    ],
)
def test_backward_through_other_results_raises(call):
    x, y = (torch.tensor(x, requires_grad=True) for x in linked_compositions(20, [5, 3], 2))
    with pytest.raises(NotImplementedError, match="no gradients"):
        (call(x, y).sum() + x.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises():
    x = torch.ones(2, 3)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no gradients"):
        mbgpu.clr(forward_ad.make_dual(x, x))


def test_second_derivatives_raise(rng):
    x = torch.tensor(rng.uniform(1, 2, (2, 3)), requires_grad=True)
    loss = mbgpu.clr(x)[0, 0]
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(gradient[0], (torch.eye(3, dtype=x.dtype)[0] - 1 / 3) / x[0])
    for call in (
        (loss + gradient.square().sum()).backward,
        lambda: torch.autograd.functional.hessian(lambda x: mbgpu.clr(x)[0, 0], x),
        lambda: torch.autograd.functional.jvp(mbgpu.clr, x, x),
    ):
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: mbgpu.gsvd(x, y).v.mul_(2),
        lambda x, y: mbgpu.gsvdvals([x, x * y], [y, y]),
        lambda x, y: mbgpu.sca(OrderedDict(x=x, y=y), 2, shared="rows").shared,
    ],
    ids=["changed in place", "a batch in lists", "an ordered dict"],
)
def test_gradients_are_correct_for_containers_and_in_place_updates(call, rng):
    tensors = [torch.tensor(x, requires_grad=True) for x in rng.normal(size=(2, 5, 3))]
    assert torch.autograd.gradcheck(call, tensors, fast_mode=True)


def test_pls_prediction_from_centred_data_passes_gradcheck(rng):
    x, y, x_new = (torch.tensor(x - x.mean(0)) for x in rng.normal(size=(3, 9, 4)))

    def predict(x):
        fit = mbgpu.compositional_pls(x, y, 2, compositional="none")
        return (x_new - fit.x_means) @ fit.x_weights @ fit.y_loadings.T + fit.y_means

    assert torch.autograd.gradcheck(predict, x.requires_grad_(), fast_mode=True)


def test_jax_grad_of_non_differentiable_function_raises():
    jax = pytest.importorskip("jax")
    with pytest.raises(NotImplementedError, match=r"no gradients through hogsvd.*stop_gradient"):
        jax.grad(lambda x: mbgpu.hogsvd([x, x], shared="rows").shared.sum())(np.eye(2, dtype="f"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mbgpu.SCA(2).fit_transform([x, x]),
        lambda x: mbgpu.GSVD().fit([x, x]),
        lambda x: mbgpu.CompositionalPLS(1).fit(x, x),
    ],
)
def test_tracing_an_estimator_raises(call):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"cannot run under jax\.jit"):
        jax.eval_shape(call, np.ones((7, 3), "f"))


@pytest.mark.parametrize("function", [mbgpu.clr, mbgpu.clr_inverse])
def test_log_ratio_transforms_support_gradients_and_tracing(function, rng):
    check_gradients(function, rng.uniform(1, 2, (4, 3)))
    check_tracing(function, rng.uniform(1, 2, (4, 3)))


@pytest.mark.parametrize("name", CALLS)
def test_torch_compile_matches_eager_call(name):
    function, arrays = CALLS[name](0)
    tensors = [torch.asarray(x) for x in arrays]
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: function(*(2 * x for x in args))[0] + 1, backend="eager")
    torch.testing.assert_close(compiled(*tensors), function(*(2 * x for x in tensors))[0] + 1)


def test_sharded_input_raises():
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",))
    x = jax.device_put(np.eye(4), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    with pytest.raises(ValueError, match="sharded over 2 devices"):
        mbgpu.gsvd(x, x)


def test_backward_through_tied_pls_components_raises():
    signs = [[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]]
    x = torch.tensor(signs, dtype=torch.float64, requires_grad=True)
    weights = mbgpu.compositional_pls(x, x.detach(), 1, compositional="none").x_weights
    with pytest.raises(FloatingPointError, match="tie"):
        weights.sum().backward()
