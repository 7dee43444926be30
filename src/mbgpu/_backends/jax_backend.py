"""The JAX backend."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mbgpu._backends.base import MAX_SEQUENTIAL_SUM_LENGTH, Backend
from mbgpu._types import Array, StaticString

_TRACING_ERROR_MESSAGE = (
    "This call cannot run under jax.jit, jax.vmap or jax.grad, since it branches "
    "on its values. clr, gsvd, sca, jadoc, ajd, rotate_to_target and compositional_pls can."
)


@cache
def _get_jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    static_names = [
        parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    ]
    return jax.jit(function, static_argnames=static_names)


def _get_devices_by_name() -> dict[str, Any]:
    cpus = jax.local_devices(backend="cpu")
    devices = {f"cpu:{index}" if index else "cpu": device for index, device in enumerate(cpus)}
    for index, device in enumerate(jax.local_devices()):
        if device.platform != "cpu":
            devices[f"{'cuda' if device.platform == 'gpu' else device.platform}:{index}"] = device
    return devices


def _get_device(x: Array) -> Any:
    if isinstance(x, jax.core.Tracer):  # A tracer has no device yet.
        return jax.local_devices()[0]
    if len(x.devices()) > 1:
        raise ValueError(
            f"The array is sharded over {len(x.devices())} devices, and mbgpu computes on one. "
            "Gather it with jax.device_put(x, jax.devices()[0]), or use a Dask array."
        )
    return next(iter(x.devices()))


jax.tree_util.register_static(StaticString)


class JaxBackend(Backend):
    is_mutable = False
    has_jit = True
    has_thread_pool = True

    def list_devices(self) -> dict[str, str]:
        return {name: device.device_kind.upper() for name, device in _get_devices_by_name().items()}

    def from_numpy(self, x: Array, device: str) -> Array:
        with jax.enable_x64(True):  # Otherwise float64 is silently rounded to float32.
            return jax.device_put(x, _get_devices_by_name()[device])

    def to_numpy(self, x: Array) -> Array:
        if self.is_traced(x):
            raise TypeError(_TRACING_ERROR_MESSAGE)
        return np.array(x)  # A view would be read-only.

    def has_float64(self, x: Array) -> bool:
        return _get_device(x).platform in ("cpu", "gpu") and (
            jax.config.jax_enable_x64 or not self.is_traced(x)
        )

    def get_device_name(self, x: Array) -> str:
        return next(
            name for name, device in _get_devices_by_name().items() if device == _get_device(x)
        )

    def get_csr_arrays(self, x: Any) -> tuple[Array, Array, Array]:
        from jax.experimental.sparse import BCSR

        with jax.enable_x64(True):
            x = BCSR.from_bcoo((x.to_bcoo() if isinstance(x, BCSR) else x).sum_duplicates())
            nnz = int(x.indptr[-1])  # Later entries are padding.
            return x.data[:nnz], x.indices[:nnz], x.indptr.astype(x.indices.dtype)

    def build_csr_matmat(
        self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
    ) -> Callable[[Array], Array]:
        from jax.experimental.sparse import BCSR, CSR, csr_matmat

        if self.is_on_cpu(data):
            return BCSR((data, indices, indptr), shape=shape).__matmul__
        # BCSR reaches cuSPARSE only under a global flag.
        return partial(csr_matmat, CSR((data, indices, indptr), shape=shape))

    def is_on_cpu(self, x: Array) -> bool:
        return _get_device(x).platform == "cpu"

    def get_total_memory(self, x: Array) -> int:
        statistics = _get_device(x).memory_stats()
        return int(statistics["bytes_limit"]) if statistics else super().get_total_memory(x)

    def get_free_memory(self, x: Array) -> int:
        if statistics := _get_device(x).memory_stats():
            return int(statistics["bytes_limit"] - statistics["bytes_in_use"])
        return super().get_free_memory(x)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

    @contextmanager
    def use_call_settings(self, x: Array) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().use_call_settings(x))
            stack.enter_context(jax.default_matmul_precision("highest"))
            if not self.is_traced(x):  # A trace keeps its dtypes, and has no device yet.
                stack.enter_context(jax.enable_x64(True))
                stack.enter_context(jax.default_device(_get_device(x)))
                stack.enter_context(jax.core.eval_context())  # Constants within a user's trace
            try:
                yield
            except jax.errors.ConcretizationTypeError as error:
                raise TypeError(_TRACING_ERROR_MESSAGE) from error

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def stop_gradient(self, x: Array) -> Array:
        def compute_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            (primal,) = self.raise_on_gradient(list(primals), "mbgpu gives no second derivatives.")
            return primal, jax.numpy.zeros_like(tangents[0])

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(compute_jvp)
        return jax.lax.stop_gradient(identity(x))  # Dense zero tangents give NaN at ties.

    def from_host(self, values: Array, prototype: Array) -> Array:
        # Unlike `asarray`, this compiles nothing.
        return jax.device_put(values, None if self.is_traced(prototype) else prototype.device)

    def zeros(self, shape: tuple[int, ...], prototype: Array) -> Array:
        if self.is_traced(prototype) or math.prod(shape) > 2**20:
            return super().zeros(shape, prototype)
        return self.from_host(np.zeros(shape, prototype.dtype), prototype)

    def raise_on_gradient(self, inputs: list[Array], message: str) -> list[Array]:
        def raise_error(*_: Any) -> None:
            raise NotImplementedError(message.replace("detach", "use jax.lax.stop_gradient on"))

        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(raise_error)
        return list(map(identity, inputs))

    def run_cond[State](
        self, condition: Array, if_true: Callable[[], State], if_false: Callable[[], State]
    ) -> State:
        if self.is_traced(condition):
            return jax.lax.cond(condition, if_true, if_false)
        return super().run_cond(condition, if_true, if_false)

    def run_while_loop[State](
        self, condition: Callable[[State], Array], body: Callable[[State], State], state: State
    ) -> State:
        return jax.lax.while_loop(condition, body, state)

    def synchronize(self, result: Any, x: Array) -> None:
        if not self.is_traced(x):
            jax.block_until_ready(result)

    def jit_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _get_jitted(function)

    def run_for_loop[State](
        self, body: Callable[[Any, State], State], state: State, n_iterations: int
    ) -> State:
        return jax.lax.fori_loop(0, n_iterations, body, state)

    def set_row(self, x: Array, index: Any, row: Array) -> Array:
        return x.at[index].set(row)

    def call_native_eigh(self, x: Array) -> Any:
        if self.is_on_cpu(x):
            return super().call_native_eigh(x)
        # Up to 32 x 32, CUDA's default is Jacobi, which loses orthogonality. Both take batches.
        vectors, values = jax.lax.linalg.eigh(
            x, implementation=jax.lax.linalg.EighImplementation.QR
        )
        return values, vectors

    def call_native_svd(self, x: Array, full: bool) -> Any:
        if self.is_on_cpu(x):
            return super().call_native_svd(x, full)
        # CUDA's default, Jacobi, loses orthogonality on ill-conditioned matrices. POLAR perturbs
        # nearly singular ones, and so the small singular values that decide a rank.
        return jax.lax.linalg.svd(x, full_matrices=full, algorithm=jax.lax.linalg.SvdAlgorithm.QR)

    def compute_row_dots(self, x: Array, y: Array) -> Array:
        return jax.numpy.einsum("...i,...i->...", self.conj(x), y)

    def multiply(self, x: Array, y: Array) -> Array:
        # XLA is fast only if the large operand is not transposed.
        return self.contract_rows(x.mT, y) if self._is_long_float32_sum(x, x.shape[1]) else x @ y

    def _is_long_float32_sum(self, x: Array, length: int) -> bool:
        return length >= 2 * MAX_SEQUENTIAL_SUM_LENGTH and self.is_single(x)

    def compute_sum_of_squares(self, x: Array) -> Array:
        # On the CPU a dot is threaded and a reduction is not; in float32 it would lose digits.
        return jax.numpy.vdot(x, x) if x.dtype == np.float64 else super().compute_sum_of_squares(x)

    def compute_gram(self, x: Array) -> Array:
        if self._is_long_float32_sum(x, x.shape[0]):
            return self.contract_rows(self.conj(x), x)
        # The recursive default is slow, since XLA copies slices, and `symmetric_product` needs a
        # copy of the entire transpose. Materializing a small transpose is faster, though.
        left = self.conj(x).mT
        return (jax.lax.optimization_barrier(left) if x.size <= 2**22 else left) @ x


BACKEND = JaxBackend(jax.numpy, "jax")
