"""The PyTorch backend."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.autograd import forward_ad

from mbgpu._backends.base import MAX_SEQUENTIAL_SUM_LENGTH, MPS_ERROR_MESSAGE, Backend, sum_halves
from mbgpu._backends.gradients import is_recording
from mbgpu._types import Array

_UNDEFINED_GRADIENT_MESSAGE = (
    "There is no gradient here: components tie or vanish, so the data do not determine them."
)
_UPLOAD_CHUNK_BYTES = 2**25


class _RecomputeInBackward(torch.autograd.Function):  # type: ignore[misc]
    """Connects computed results to their inputs, and recomputes them only in `backward`."""

    @staticmethod
    def forward(context: Any, results: list[Array], recompute: Any, *inputs: Array) -> Any:
        # The results are cloned because the caller may modify them in place.
        outputs = tuple(result.detach().clone() for result in results)
        context.recompute = recompute
        context.results = results
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *output_gradients: Array) -> Any:
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in context.saved_tensors]
            results = context.recompute(*inputs)
            total = sum(0 * x.sum().real for x in inputs)
            for old, new, output_gradient in zip(
                context.results, results, output_gradients, strict=True
            ):
                if output_gradient is not None and new.requires_grad:
                    new = new[tuple(map(slice, old.shape))]
                    is_used = output_gradient != 0
                    _check_recomputed(old, new.detach(), is_used, inputs)
                    total = (
                        total
                        + (torch.where(is_used, new, 0) * output_gradient.detach().conj())
                        .sum()
                        .real
                    )
            gradients = torch.autograd.grad(total, inputs)
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise FloatingPointError(_UNDEFINED_GRADIENT_MESSAGE)
        return (
            None,
            None,
            *_ForbidSecondDerivative.apply(gradients, *context.saved_tensors, *output_gradients),
        )


class _ForbidSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Gradients that raise if differentiated. `once_differentiable` may give zeros instead."""

    @staticmethod
    def forward(context: Any, gradients: tuple[Array, ...], *sources: Array) -> Any:
        return gradients

    @staticmethod
    def backward(context: Any, *output_gradients: Array) -> Any:
        raise NotImplementedError("mbgpu gives no second derivatives.")


def _check_recomputed(old: Array, new: Array, is_used: Array, inputs: list[Array]) -> None:
    """Raise unless the recomputed `new` matches `old` in the entries where `is_used` holds."""
    eps = torch.finfo(old.dtype).eps
    if old.ndim == 1:  # The means of centred data are rounding errors, which differ by code path.
        rounding_tolerance = (
            8 * eps * max((x.detach().abs().max() for x in inputs if x.numel()), default=0)
        )
        is_used = is_used & ~(torch.maximum(old.abs(), new.abs()) <= rounding_tolerance)
    magnitude = torch.where(is_used, old, 0).abs().sum()
    error = torch.where(is_used, old - new, 0).abs().sum()
    if not error <= eps**0.25 * magnitude:
        raise FloatingPointError(_UNDEFINED_GRADIENT_MESSAGE)


def _upload_through_pinned_memory(source: Array, device: str) -> Array:
    """All cores copy a chunk into pinned memory, while the previous one is in transfer."""
    if source.ndim == 2 and source.stride(0) < source.stride(1):
        return _upload_through_pinned_memory(source.mT, device).mT
    result = torch.empty(source.shape, dtype=source.dtype, device=device)
    chunk_count = -(-source.nbytes // _UPLOAD_CHUNK_BYTES)
    for chunk, target in zip(source.chunk(chunk_count), result.chunk(chunk_count), strict=True):
        staging = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu", pin_memory=True)
        target.copy_(staging.copy_(chunk), non_blocking=True)
    return result


@contextmanager
def _use_ieee_products(is_cuda: bool) -> Iterator[None]:
    """Suspend TF32 or bfloat16 products, at each level of the settings that asks for them.

    A level reports its parent's value if it has none. Going down from the root, only values that
    were set explicitly remain, so restoring them turns no inherited value into an explicit one.
    """
    get_precision = torch._C._get_fp32_precision_getter
    set_precision = torch._C._set_fp32_precision_setter
    backend = "cuda" if is_cuda else "mkldnn"
    with ExitStack() as stack:
        if get_precision(backend, "matmul") not in ("none", "ieee"):
            for level, operation in [("generic", "all"), (backend, "all"), (backend, "matmul")]:
                if (precision := get_precision(level, operation)) not in ("none", "ieee"):
                    set_precision(level, operation, "ieee")
                    stack.callback(set_precision, level, operation, precision)
        yield


class TorchBackend(Backend):
    solver_errors = (torch.linalg.LinAlgError,)
    has_thread_pool = True
    max_batched_eigh_size = 32 if torch.__version__ < "2.12" else math.inf

    def list_devices(self) -> dict[str, str]:
        devices = super().list_devices()
        for index in range(torch.cuda.device_count()):
            devices[f"cuda:{index}"] = torch.cuda.get_device_name(index)
        return devices

    def from_numpy(self, x: Array, device: str) -> Array:
        # Tensors can be neither read-only nor negatively strided.
        is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
        tensor = torch.from_numpy(x if is_shareable else np.array(x, order="C"))
        if tensor.nbytes > _UPLOAD_CHUNK_BYTES and device.startswith("cuda"):
            return _upload_through_pinned_memory(tensor, device)
        return tensor.to(device)

    def from_host(self, values: Array, prototype: Array) -> Array:
        return self.from_numpy(np.asarray(values), str(prototype.device))

    def to_numpy(self, x: Array) -> Array:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def normalize_input(self, x: Array) -> Array:
        return x if is_recording() else x.detach()

    def has_float64(self, x: Array) -> bool:
        return True

    def get_device_name(self, x: Array) -> str:
        return str(x.device)

    def get_csr_arrays(self, x: Any) -> tuple[Array, Array, Array]:
        with warnings.catch_warnings(action="ignore"):  # It warns that CSR support is in beta.
            x = x.detach()
            x = x if x.layout == torch.sparse_csr else x.to_sparse_coo().coalesce().to_sparse_csr()
        return x.values(), x.col_indices(), x.crow_indices()

    def build_csr_matmat(
        self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]
    ) -> Callable[[Array], Array]:
        with warnings.catch_warnings(action="ignore"):
            matrix = torch.sparse_csr_tensor(indptr, indices, data, shape, device=data.device)
        return lambda dense: matrix @ dense

    def is_on_cpu(self, x: Array) -> bool:
        return x.device.type == "cpu"

    def get_total_memory(self, x: Array) -> int:
        if x.is_cuda:
            return int(torch.cuda.get_device_properties(x.device).total_memory)
        return super().get_total_memory(x)

    def get_free_memory(self, x: Array) -> int:
        if not x.is_cuda:
            return super().get_free_memory(x)
        cached = torch.cuda.memory_reserved(x.device) - torch.cuda.memory_allocated(x.device)
        return int(torch.cuda.mem_get_info(x.device)[0] + cached)

    def is_out_of_memory(self, error: Exception) -> bool:
        # The CPU allocator raises a plain RuntimeError.
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            pattern in str(error) for pattern in ("can't allocate memory", "out of memory")
        )

    @contextmanager
    def use_call_settings(self, x: Array) -> Iterator[None]:
        """Also suspend autocast, and TF32 or bfloat16 products."""
        if x.device.type == "mps":
            raise ValueError(MPS_ERROR_MESSAGE)
        with (
            super().use_call_settings(x),
            _use_ieee_products(x.is_cuda),
            torch.autocast(x.device.type, enabled=False),
            torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        ):
            yield

    def synchronize(self, result: Any, x: Array) -> None:
        if x.is_cuda:
            torch.cuda.synchronize(x.device)

    def requires_gradient(self, x: Array) -> bool:
        if x.layout == torch.strided and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError("mbgpu gives no gradients in PyTorch's forward mode.")
        return bool(x.requires_grad and torch.is_grad_enabled())

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def attach_gradients(
        self, results: list[Array], inputs: list[Array], recompute: Callable[..., list[Array]]
    ) -> list[Array]:
        return list(_RecomputeInBackward.apply(results, recompute, *inputs)) if results else []

    def set_row(self, x: Array, index: Any, row: Array) -> Array:
        x = x.clone() if is_recording() else x
        # A 0-d index would cause a host read.
        x[index[None] if torch.is_tensor(index) else index] = row
        return x

    def cholesky(self, x: Array) -> Array:
        factor, status = torch.linalg.cholesky_ex(x)  # The `_ex` form does not wait for the device.
        return factor.masked_fill((status != 0)[..., None, None], torch.nan)

    def call_native_eigh(self, x: Array) -> Any:
        if not self.is_single(x):
            return torch.linalg.eigh(x)
        # In single precision, MKL fails on many matrices that have rows of zeros, and CUDA uses
        # Jacobi's method at medium sizes, which is slower and less accurate than double precision.
        if x.is_cpu:
            with suppress(torch.linalg.LinAlgError):
                values, vectors = torch.linalg.eigh(x)
                if vectors.isfinite().all():
                    return values, vectors
        values, vectors = torch.linalg.eigh(x.to(torch.promote_types(x.dtype, torch.float64)))
        return values.float(), vectors.to(x.dtype)

    def call_native_svd(self, x: Array, full: bool) -> Any:
        # CUDA's default, Jacobi, loses orthogonality on ill-conditioned matrices.
        return torch.linalg.svd(x, full_matrices=full, driver="gesvd" if x.is_cuda else None)

    def find_largest_magnitudes(self, x: Array, k: int) -> Array:
        return torch.topk(x.abs(), k).values

    def find_largest_indices(self, x: Array, k: int) -> Array:
        return torch.topk(x.abs(), k, sorted=False).indices

    def compute_row_dots(self, x: Array, y: Array) -> Array:
        # In float32, `vector_norm` loses accuracy on long rows.
        if x is y and x.shape[-1] > MAX_SEQUENTIAL_SUM_LENGTH and self.is_single(x):
            return sum_halves(lambda span: self.compute_row_dots(*[x[..., span]] * 2), x.shape[-1])
        if x is y:  # Both forms avoid a temporary the size of x.
            return torch.linalg.vector_norm(x, dim=-1).square()
        if x.ndim == y.ndim == 3 and y.shape[1] == 1:
            return (y @ x.mH)[:, 0, :]
        return super().compute_row_dots(x, y)

    def add_to_diagonal(self, x: Array, value: float) -> Array:
        x.diagonal(dim1=-2, dim2=-1).add_(value)
        return x

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        if x.stride(0) < x.stride(1):  # The result keeps the layout of x.
            return torch.addmm(x.mT, right.mT, left.mT, alpha=-1).mT
        return torch.addmm(x, left, right, alpha=-1)

    def compute_sum_of_squares(self, x: Array) -> Array:
        contiguous_axis = 0 if x.ndim == 2 and x.stride(0) < x.stride(1) else -1
        return torch.linalg.vector_norm(x, dim=contiguous_axis).square().sum()


BACKEND = TorchBackend(array_api_compat.torch, "torch")
