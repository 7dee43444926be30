"""A GPU simulated on PyTorch's CPU, which counts kernel launches and transfers."""

import math
import time
from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mbgpu._backends import loop
from mbgpu._backends.torch_backend import TorchBackend

_MATMUL_OPERATORS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
_MAX_BATCHED_EIGH_SIZE = 32  # That of PyTorch 2.11, the oldest supported


def count_launches(operator, arguments):
    """Return 0 for a view, the batch size if cuSOLVER loops over the batch, and otherwise 1."""
    aten = torch.ops.aten
    is_looping = operator in (aten.linalg_qr.default, aten._linalg_svd.default) or (
        operator is aten._linalg_eigh.default and arguments[0].shape[-1] > _MAX_BATCHED_EIGH_SIZE
    )
    return math.prod(arguments[0].shape[:-2]) if is_looping else int(not operator.is_view)


class SimulatedDevice(TorchDispatchMode):
    """Within `with`, `uploads` and `reads` record the bytes of each transfer, and `operations`
    counts the kernel launches. `kernel_seconds` is the time that would be spent on a GPU.

    With `sum_sequentially`, float32 matrix products add their terms in order, as a GPU may.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.uploads = []
        self.reads = []
        self.sparse_product_count = 0
        self.operations = 0
        self.in_loops = Counter()
        self.kernel_seconds = 0.0
        self._instrument_loops(monkeypatch)
        self.is_counting = False
        self.sum_sequentially = False
        self.free_memory = 80 * 10**9
        monkeypatch.setattr(TorchBackend, "is_on_cpu", lambda *_: False)
        monkeypatch.setattr(TorchBackend, "get_total_memory", lambda *_: 80 * 10**9)
        monkeypatch.setattr(TorchBackend, "get_free_memory", lambda *_: self.free_memory)
        monkeypatch.setattr(TorchBackend, "max_batched_eigh_size", _MAX_BATCHED_EIGH_SIZE)
        for name in ("numpy", "tolist", "__dlpack__"):
            wrapper = self._record_transfers(getattr(torch.Tensor, name), torch.Tensor, self.reads)
            monkeypatch.setattr(torch.Tensor, name, wrapper)
        for name in ("from_numpy", "asarray"):
            wrapper = self._record_transfers(getattr(torch, name), np.ndarray, self.uploads)
            monkeypatch.setattr(torch, name, wrapper)

    def _instrument_loops(self, monkeypatch):
        """`in_loops` counts what a compiled loop would save: all but one operation and read."""
        run_eager_loop = loop._run_eager_loop

        def run_instrumented_loop(state, *arguments):
            initial_operations = self.operations
            initial_reads = len(self.reads)
            result = run_eager_loop(state, *arguments)
            if isinstance(state.loss, torch.Tensor):
                self.in_loops.update(
                    operations=self.operations - initial_operations - 1,
                    reads=len(self.reads) - initial_reads - 1,
                )
            return result

        monkeypatch.setattr(loop, "_run_eager_loop", run_instrumented_loop)

    def _record_transfers(self, function, source_type, byte_counts):
        def wrapper(x, *args, **kwargs):
            if self.is_counting and isinstance(x, source_type):
                byte_counts.append(x.nbytes)
            return function(x, *args, **kwargs)

        return wrapper

    def __enter__(self):
        self.is_counting = True
        return super().__enter__()

    def __exit__(self, *error):
        self.is_counting = False
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += count_launches(func, args)
        if func is torch.ops.aten._local_scalar_dense.default:
            self.reads.append(args[0].element_size())
        elif func in _MATMUL_OPERATORS and args[0].layout != torch.strided:
            self.sparse_product_count += 1
        elif func in _MATMUL_OPERATORS and self.sum_sequentially and args[0].dtype == torch.float32:
            left, right = (np.from_dlpack(operand.contiguous()) for operand in args)
            terms = left[..., :, :, None] * right[..., None, :, :]
            if terms.size:
                return torch.tensor(np.cumsum(terms, axis=-2, dtype=np.float32)[..., -1, :])
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self.kernel_seconds += time.perf_counter() - start
        return result
