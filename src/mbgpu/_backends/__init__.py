"""Devices, native primitives and compilation. Only this package imports CuPy, PyTorch or JAX."""

from mbgpu._backends.execution import (
    asarray,
    check_memory_requirement,
    differentiable_entry_point,
    entry_point,
    get_itemsize,
    get_memory_budget,
    jit_compile,
    memory_budget,
)
from mbgpu._backends.factorizations import cholesky, eigh, eigvalsh, qr, svd, svdvals
from mbgpu._backends.gradients import forbid_gradients, requires_static_shapes
from mbgpu._backends.registry import get_backend, get_namespace, is_array, is_traced, to_numpy

__all__ = [
    "asarray",
    "check_memory_requirement",
    "cholesky",
    "differentiable_entry_point",
    "eigh",
    "eigvalsh",
    "entry_point",
    "forbid_gradients",
    "get_backend",
    "get_itemsize",
    "get_memory_budget",
    "get_namespace",
    "is_array",
    "is_traced",
    "jit_compile",
    "memory_budget",
    "qr",
    "requires_static_shapes",
    "svd",
    "svdvals",
    "to_numpy",
]
