"""`mbgpu demo`: every method on scikit-learn's digits and on simulated omics-sized blocks."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np

import mbgpu
from mbgpu._backends.diagnostics import time_call
from mbgpu._backends.execution import get_compute_device_spec
from mbgpu._types import Array
from mbgpu.cli.options import device_options, select_device

type Transfer = Callable[[Array], Array]


def _run_timed(title: str, function: Callable[[], Any]) -> Any:
    seconds, result = time_call(function)
    click.echo(f"\n{title}  [{seconds:.3f} s]")
    return result


def _format_percentages(values: Array) -> str:
    return " ".join(f"{value:6.1%}" for value in mbgpu.to_numpy(values))


def _print_explained(explained: Array, block_names: tuple[str, str]) -> None:
    for name, ratios in zip(block_names, mbgpu.to_numpy(explained), strict=True):
        click.echo(f"  {name:9} {_format_percentages(ratios)}")


def _print_gsvd(model: Any) -> None:
    counts = Counter(model.summary()["kind"])
    first, second = (
        f"{counts[f'distinctive for {name}']} mostly in {name}" for name in model.block_names_
    )
    click.echo(f"  {first}, {counts['common']} common, {second}, {counts['noise']} noise")


def _print_disco(result: Any, block_names: tuple[str, str]) -> None:
    pattern = mbgpu.to_numpy(result.pattern)
    kinds = ["common" if column.all() else block_names[column.argmax()] for column in pattern.T]
    kinds = np.where(mbgpu.to_numpy(result.noise), "noise", kinds).tolist()
    click.echo(f"  {'component':9} " + " ".join(f"{kind:>6}" for kind in kinds))
    _print_explained(result.explained, block_names)


def _print_jadoc(result: Any, matrices: Array) -> None:
    initial_rms = np.sqrt(np.mean(matrices[:, ~np.eye(matrices.shape[1], dtype=bool)] ** 2))
    click.echo(
        f"  off-diagonal RMS {initial_rms:.4g} before, {result.residual:.4g} after "
        f"{result.convergence.n_iter} iterations"
    )


def _print_pls(result: Any) -> None:
    click.echo(f"  R2X {_format_percentages(result.r2x)}\n  R2Y {_format_percentages(result.r2y)}")


def _run_digits_demo(to_device: Transfer) -> None:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    click.echo("\n== Handwritten digits: 1,797 images of 8 x 8 pixels ==")
    digits = {"threes": to_device(images[labels == 3]), "eights": to_device(images[labels == 8])}
    model = mbgpu.GSVD(10, shared="columns")
    _print_gsvd(_run_timed("Adapted GSVD of the threes and the eights", lambda: model.fit(digits)))

    halves = [to_device(half - half.mean(axis=0)) for half in np.hsplit(images, 2)]
    title = "DISCO of top and bottom halves"
    result = _run_timed(title, lambda: mbgpu.disco(halves, 6, shared="rows"))
    _print_disco(result, ("top", "bottom"))

    covariances = np.stack([np.cov(images[labels == digit].T) for digit in range(10)])
    title = "JADOC of the ten digits' covariances"
    _print_jadoc(_run_timed(title, lambda: mbgpu.jadoc(to_device(covariances))), covariances)

    model = mbgpu.SCA(3, keep=4)
    title = "Sparse SCA of the halves, 4 pixels of each per component"
    _run_timed(title, lambda: model.fit(halves))
    _print_explained(model.explained_, ("top", "bottom"))

    train_blocks = [to_device(half[::2]) for half in np.hsplit(images, 2)]
    test_blocks = [to_device(half[1::2]) for half in np.hsplit(images, 2)]
    model = mbgpu.BlockPLSDA(9, keep=10, rule="average")
    title = "Block PLS-DA of the digit, trained on every other image"
    _run_timed(title, lambda: model.fit(train_blocks, labels[::2]))
    accuracy = model.score(test_blocks, labels[1::2])
    top_accuracy = model.score([test_blocks[0], None], labels[1::2])
    click.echo(f"  test accuracy {accuracy:.0%}; from the top half alone, {top_accuracy:.0%}")

    top, bottom = map(to_device, np.hsplit(images + 1, 2))
    title = "PLS of the top and bottom halves as compositions of intensity"
    _print_pls(_run_timed(title, lambda: mbgpu.compositional_pls(top, bottom, 4)))


def _run_omics_demo(to_device: Transfer) -> None:
    from mbgpu.simulate import linked_blocks, linked_compositions, similar_matrices

    click.echo("\n== Simulated: 2 common components, 2 only in mRNA and 1 only in miRNA ==")
    arrays = linked_blocks(300, [20_000, 10_000], [[1, 1, 1, 1, 0], [1, 1, 0, 0, 1]])
    blocks = {"mRNA": to_device(arrays[0]), "miRNA": to_device(arrays[1])}
    title = "DISCO, 300 x (20,000 + 10,000)"
    result = _run_timed(title, lambda: mbgpu.disco(blocks, 5, shared="rows"))
    _print_disco(result, ("mRNA", "miRNA"))
    _print_gsvd(_run_timed("Adapted GSVD of the same", lambda: mbgpu.GSVD(5).fit(blocks)))

    click.echo("\n== Simulated: similar covariances, and compositions with 3 common factors ==")
    matrices = similar_matrices(5, 500, 0.99)
    result = _run_timed("JADOC, 5 x 500 x 500", lambda: mbgpu.jadoc(to_device(matrices)))
    _print_jadoc(result, matrices)
    x, y = map(to_device, linked_compositions(300, [20_000, 2_000], 3))
    _print_pls(_run_timed("PLS, 300 x (20,000, 2,000)", lambda: mbgpu.compositional_pls(x, y, 5)))


def _run_signal_demo(to_device: Transfer) -> None:
    click.echo("\n== Simulated: 16 noisy sinusoids, mixed at random into 16 channels ==")
    rng = np.random.default_rng(0)
    times = np.arange(20_000)[:, None]
    sources = np.sin(times * np.linspace(0.05, 3, 16)) + rng.normal(size=(20_000, 16))
    channels = to_device(sources @ rng.normal(size=(16, 16)))
    estimates = _run_timed("SOBI, 20,000 x 16", lambda: mbgpu.SOBI().fit_transform(channels))
    correlations = np.corrcoef(sources.T, mbgpu.to_numpy(estimates).T)[:16, 16:]
    min_correlation = np.abs(correlations).max(axis=1).min()
    click.echo(f"  every source is recovered with a correlation of {min_correlation:.3f} or more")


@click.command()
@device_options
def demo(backend: str | None, device: str | None) -> None:
    """Run the main methods on real and simulated data.

    Example: mbgpu demo --backend torch --device auto
    """
    backend, device = select_device(backend, device)
    if get_compute_device_spec(backend, device)[0] == "jax":
        click.echo("Times include compilation, which a second call of the same shape skips.")
    to_device = partial(mbgpu.asarray, backend=backend, device=device, dtype="float64")
    _run_digits_demo(to_device)
    _run_omics_demo(to_device)
    _run_signal_demo(to_device)
