"""The loop that drives every solver: in Python, or compiled on a backend with JIT.

A solver is `init`, a pure `step(problem, state)` and a result builder. Its state is a named tuple
of arrays with fixed shapes and dtypes, including the fields `loss` and `done`. Those two have the
batch shape, which is a prefix of every other field's shape. A line search may add the field
`retrying`, for a failed iteration that is not counted as a step; such a solver sets `done` at
`max_iter` itself.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mbgpu._backends.execution import jit_compile
from mbgpu._backends.registry import get_backend, get_namespace, is_traced, to_numpy
from mbgpu._types import Array, Callback, Convergence, FactorizationError, Progress, StaticString


class _SolverState(Protocol):
    @property
    def loss(self) -> Array: ...
    @property
    def done(self) -> Array: ...


type Step = Callable[[Any, Any], Any]


class _LoopState(NamedTuple):
    state: Any
    n_steps: Array  # The maximum of `step_counts`
    step_counts: Array  # One per problem of the batch
    losses: Array  # (max_iter + 1, ...)


def select_by_mask(mask: Array, if_true: Any, if_false: Any) -> Any:
    """Apply `where` to the arrays of two nested tuples. `mask` has the batch shape."""
    if isinstance(if_true, tuple | list):
        items = [select_by_mask(mask, *pair) for pair in zip(if_true, if_false, strict=True)]
        return type(if_true)(*items) if hasattr(if_true, "_fields") else type(if_true)(items)
    xp = get_namespace(mask)
    expanded_mask = xp.reshape(mask, (*mask.shape, *[1] * (if_true.ndim - mask.ndim)))
    return xp.where(expanded_mask, if_true, if_false)


def run_cond[Result](
    condition: Array, if_true: Callable[[], Result], if_false: Callable[[], Result]
) -> Result:
    """Run one branch, for a rare or expensive case. Outside a compiled loop it synchronizes."""
    return get_backend(condition).run_cond(condition, if_true, if_false)


def select_lazily[Result](
    mask: Array,
    if_true: Callable[[], Result],
    if_false: Callable[[], Result],
    *,
    is_expensive: bool = False,
) -> Result:
    """`select_by_mask(mask, if_true(), if_false())`, skipping `if_true` if `mask` is all false.

    Outside a compiled loop, a GPU computes both branches to avoid a synchronization, unless
    `is_expensive` is set for `if_true`.
    """
    backend = get_backend(mask)

    def run_both() -> Result:
        return select_by_mask(mask, if_true(), if_false())

    if not (is_expensive or backend.is_traced(mask) or backend.is_on_cpu(mask)):
        return run_both()
    if mask.ndim == 0:
        return run_cond(mask, if_true, if_false)
    return run_cond(backend.xp.any(mask), run_both, if_false)


def run_while_loop[State](
    condition: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """Run a short loop within a step, such as a line search. It synchronizes as `run_cond` does."""
    should_continue = condition(state)
    if is_traced(should_continue):
        return get_backend(should_continue).run_while_loop(condition, body, state)
    while bool(should_continue):
        state = body(state)
        should_continue = condition(state)
    return state


def _apply_step(step: Step, problem: Any, state: Any) -> Any:
    """Update only the unfinished problems, so that batching changes no result."""
    new_state = step(problem, state)
    is_batch = math.prod(state.done.shape) > 1
    return select_by_mask(state.done, state, new_state) if is_batch else new_state


def _is_step_accepted(state: Any) -> Array:
    return ~state.retrying if hasattr(state, "retrying") else state.done | True


@jit_compile
def _run_compiled_loop(
    state: Any, problem: Any, *, step: Step, max_iter: int, differentiable: bool
) -> _LoopState:
    backend = get_backend(state.loss)
    xp = backend.xp

    def is_unfinished(loop: _LoopState) -> Array:
        is_running = (loop.step_counts < max_iter) & ~loop.state.done
        return xp.any(is_running & xp.isfinite(loop.state.loss))

    def run_iteration(loop: _LoopState) -> _LoopState:
        new_state = _apply_step(step, problem, loop.state)
        step_counts = loop.step_counts + (~loop.state.done & _is_step_accepted(new_state))
        n_steps = xp.max(step_counts)
        losses = backend.set_row(loop.losses, n_steps, new_state.loss)
        return _LoopState(new_state, n_steps, step_counts, losses)

    empty_losses = xp.full((max_iter + 1, *state.loss.shape), xp.nan, state.loss.dtype)
    initial_losses = backend.set_row(empty_losses, 0, state.loss)
    initial_loop = _LoopState(
        state, xp.zeros((), xp.int32), xp.zeros(state.done.shape, xp.int32), initial_losses
    )
    if differentiable:  # Reverse mode requires a static number of iterations.
        return backend.run_for_loop(
            lambda _, loop: run_cond(
                is_unfinished(loop), lambda: run_iteration(loop), lambda: loop
            ),
            initial_loop,
            max_iter,
        )
    return backend.run_while_loop(is_unfinished, run_iteration, initial_loop)


@jit_compile
def _apply_compiled_step(state: Any, problem: Any, *, step: Step) -> Any:
    return _apply_step(step, problem, state)


@jit_compile
def _stack_status(loss: Array, state: Any) -> Array:
    xp = get_namespace(loss)
    flags = (state.done, _is_step_accepted(state))
    return xp.stack([loss, *(xp.astype(flag, loss.dtype) for flag in flags)])


def _read_status(state: Any) -> tuple[Any, Any, Any]:
    """Return `loss`, `done` and whether the step was accepted, from one host read."""
    if isinstance(state.loss, (np.ndarray, np.generic)):
        return state.loss.copy(), state.done, _is_step_accepted(state)
    loss, done, is_accepted = to_numpy(_stack_status(state.loss, state))
    return loss, done > 0, is_accepted > 0


def _run_eager_loop(
    state: Any,
    update_state: Callable[[Any], Any],
    max_iter: int,
    report_progress: Callable[[int, Any], object],
) -> _LoopState:
    loss, done, _ = _read_status(state)
    n_steps = 0
    losses = [loss]
    step_counts = np.zeros(done.shape, int)[()]
    # NumPy's reductions slow small fits, so scalars use the built-ins.
    reduce_any: Callable[[Any], Any] = np.any if done.ndim else bool
    reduce_max: Callable[[Any], Any] = np.max if done.ndim else int
    while reduce_any((is_running := ~done) & (step_counts < max_iter) & (abs(loss) < math.inf)):
        state = update_state(state)
        loss, done, is_accepted = _read_status(state)
        step_counts = step_counts + (is_running & is_accepted)
        previous_n_steps = n_steps
        n_steps = int(reduce_max(step_counts))
        losses[n_steps:] = [loss]
        if n_steps > previous_n_steps:
            report_progress(n_steps, loss)
    return _LoopState(state, n_steps, step_counts, np.array(losses))


def run_solver[State: _SolverState](
    step: Callable[[Any, State], State],
    problem: Any,
    state: State,
    *,
    max_iter: int,
    stage: str,
    criterion: str,
    callback: Callback | None = None,
    differentiable: bool = False,
    use_jit: bool = True,
) -> tuple[State, Convergence]:
    """Step until every problem is done, or `max_iter` times. `criterion` names the stopping rule.

    `step` must be a module-level function, or every call recompiles it. For a batch, and under
    tracing, the `Convergence` holds arrays. A `differentiable` loop propagates gradients, and may
    keep every state. Set `use_jit=False` if `problem` holds objects that cannot be compiled.
    """

    def report_progress(n_steps: int, loss: Array) -> None:
        if callback:
            callback(Progress(stage, n_steps, max_iter, float(np.max(loss))))

    def update_state(state: State) -> State:
        if not use_jit:
            return _apply_step(step, problem, state)
        return _apply_compiled_step(state, problem, step=step)

    if is_traced(state.loss) or (get_backend(state.loss).has_jit and use_jit and not callback):
        loop = _run_compiled_loop(
            state, problem, step=step, max_iter=max_iter, differentiable=differentiable
        )
    else:
        loop = _run_eager_loop(state, update_state, max_iter, report_progress)
    if is_traced(loop.state.loss):
        return loop.state, Convergence(loop.state.done, loop.step_counts, StaticString(criterion))
    n_steps, step_counts, losses, done = map(
        to_numpy, (loop.n_steps, loop.step_counts, loop.losses, loop.state.done)
    )
    if not np.isfinite(losses[n_steps]).all():
        raise FactorizationError(
            f"{stage}: the loss is not finite after {n_steps} steps (dtype={losses.dtype}). "
            "Convert the input to float64."
        )
    stop_reason = StaticString(criterion if done.all() else "max_iter")
    if done.ndim:
        return loop.state, Convergence(done, step_counts, stop_reason)
    history = tuple(losses[: n_steps + 1].tolist())
    return loop.state, Convergence(bool(done), int(n_steps), stop_reason, history)
