"""Gradient guards: the gradient of a result is correct or an error, and never silently zero.

The default code path reads values on the host and drops null components, so PyTorch cannot
differentiate it. For `backward`, a differentiable function is recomputed on its static-shape code
path, which is the one that JAX traces.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from mbgpu._backends.registry import (
    get_backend,
    is_array,
    is_sparse,
    is_traced,
    iter_arrays,
    list_leaves,
    map_leaves,
)
from mbgpu._types import Array

_IS_GUARDED: ContextVar[bool] = ContextVar("is_guarded", default=False)
_IS_TRACING: ContextVar[bool] = ContextVar("is_tracing", default=False)
_IS_RECORDING: ContextVar[bool] = ContextVar("is_recording", default=False)


def requires_static_shapes(*arguments: Any) -> bool:
    """Whether the call is traced or differentiated, so that it must not branch on values."""
    if _IS_RECORDING.get() or _IS_TRACING.get():
        return True
    sole_argument = arguments[0] if len(arguments) == 1 else None
    if type(sole_argument) is list and sole_argument:
        sole_argument = sole_argument[0]
    if type(getattr(sole_argument, "prototype", None)) is np.ndarray:
        return False  # A fast path for NumPy blocks, which small calls check several times
    return any(map(is_traced, iter_arrays(arguments, include_named_tuples=True)))


def is_recording() -> bool:
    """Whether PyTorch's autograd is recording a recomputation."""
    return _IS_RECORDING.get()


def _call_with_flags(
    flags: list[ContextVar[bool]], function: Callable[..., Any], arguments: Any
) -> Any:
    args, kwargs = arguments
    tokens = [flag.set(True) for flag in flags]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


def _replace_leaves(tree: Any, old_leaves: list[Array], new_leaves: Any) -> Any:
    replacements = {id(old): new for old, new in zip(old_leaves, new_leaves, strict=True)}
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), tree)


def _guard_gradients(function: Callable[..., Any], *, differentiable: bool) -> Callable[..., Any]:
    message = (
        f"mbgpu gives no gradients through {function.__name__.lstrip('_')}"
        f"{' of these inputs, which must be dense arrays' * differentiable}. "
        "To treat its results as constants, detach its inputs."
    )

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _IS_GUARDED.get():
            return function(*args, **kwargs)
        arguments = (args, kwargs)
        arrays = iter_arrays(arguments, include_named_tuples=True)
        inputs = list({id(x): x for x in arrays if get_backend(x).requires_gradient(x)}.values())
        if not inputs:
            return _call_with_flags([_IS_GUARDED], function, arguments)
        backend = get_backend(inputs[0])
        if is_traced(inputs[0]):
            if not differentiable:
                guarded_inputs = backend.raise_on_gradient(inputs, message)
                arguments = _replace_leaves(arguments, inputs, guarded_inputs)
            return _call_with_flags([_IS_GUARDED, _IS_TRACING], function, arguments)

        def list_native_arrays(tree: Any) -> list[Array]:
            return [x for x in list_leaves(tree) if is_array(x) and get_backend(x) is backend]

        def recompute(*tracked_inputs: Array) -> list[Array]:
            dense_ids = {id(x) for x in list_native_arrays(arguments) if not is_sparse(x)}
            if not differentiable or any(id(x) not in dense_ids for x in inputs):
                raise NotImplementedError(message)
            tracked_arguments = _replace_leaves(arguments, inputs, tracked_inputs)
            return list_native_arrays(
                _call_with_flags([_IS_GUARDED, _IS_RECORDING], function, tracked_arguments)
            )

        result = _call_with_flags([_IS_GUARDED], function, arguments)
        outputs = list_native_arrays(result)
        tracked_outputs = backend.attach_gradients(outputs, inputs, recompute)
        return _replace_leaves(result, outputs, tracked_outputs)

    return wrapper


def forbid_gradients[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make differentiating the results of `function` an error."""
    return _guard_gradients(function, differentiable=False)


def support_gradients[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function that is differentiable whenever `requires_static_shapes` holds."""
    return _guard_gradients(function, differentiable=True)
