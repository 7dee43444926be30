"""The commands' arguments. Their implementations are imported only when they run."""

from importlib import import_module
from typing import Any

import click

from mbgpu.cli.options import (
    EXISTING_PATH,
    alpha_option,
    compute_options,
    decomposition_options,
    diagonalization_options,
    file_options,
    fit_options,
    full_option,
    keep_option,
    make_label_options,
    make_response_option,
    metadata_options,
    min_correlation_option,
    supervised_options,
    weights_option,
)


def _import_lazily(module_name: str) -> Any:
    return import_module(f"mbgpu.cli.{module_name}")


@click.command()
@decomposition_options
@full_option
@min_correlation_option
def gsvd(**options: Any) -> None:
    """Generalized SVD of two blocks; adapted, unless --full.

    Example: mbgpu gsvd tumour.csv normal.csv --components 10 --out results/
    """
    _import_lazily("fit").run_decomposition("GSVD", "GSVD", options)


@click.command()
@decomposition_options
@keep_option
def sca(**options: Any) -> None:
    """Simultaneous component analysis.

    Example: mbgpu sca rna.h5ad atac.h5ad --components 20 --out results/
    """
    _import_lazily("fit").run_decomposition("SCA", "SCA", options)


@click.command()
@decomposition_options
@keep_option
@min_correlation_option
@click.option("--pattern", help="Each block's components, such as 1110,1101.  [default: search]")
@click.option(
    "--threshold",
    type=float,
    help="Drop a component from a block where its explained variance ratio is below this "
    "fraction of its largest.  [default: 0]",
)
def disco(**options: Any) -> None:
    """Common and distinctive components (DISCO-SCA).

    Example: mbgpu disco mrna.csv mirna.csv --components 6 --scale --out results/
    """
    _import_lazily("fit").run_decomposition("DiscoSCA", "DISCO-SCA", options)


@click.command("sca-ind")
@decomposition_options
def sca_ind(**options: Any) -> None:
    """Components that are uncorrelated within every block.

    Example: mbgpu sca-ind a.csv b.csv c.csv --shared columns --out results/
    """
    _import_lazily("fit").run_decomposition("SCAInd", "SCA-IND", options)


@click.command()
@decomposition_options
@full_option
@min_correlation_option
def hogsvd(**options: Any) -> None:
    """Higher-order GSVD of three or more blocks.

    Example: mbgpu hogsvd a.csv b.csv c.csv --components 8 --out results/
    """
    _import_lazily("fit").run_decomposition("HOGSVD", "HO-GSVD", options)


@click.command("common-factors")
@decomposition_options
@full_option
@alpha_option
def common_factors(**options: Any) -> None:
    """Factors or loadings common to the blocks, by JADOC.

    Example: mbgpu common-factors site1.csv site2.csv --shared columns --out results/
    """
    _import_lazily("fit").run_decomposition("CommonFactors", "Common factors", options)


@click.command()
@file_options
@alpha_option
@click.option(
    "--method", type=click.Choice(["lbfgs", "published"]), default="lbfgs", show_default=True
)
@click.option("--rank", type=click.IntRange(1), help="Keep this many eigenpairs of each matrix.")
@diagonalization_options
def jadoc(**options: Any) -> None:
    """Diagonalize symmetric matrices jointly: one per file, or a K x N x N array.

    Example: mbgpu jadoc covariances.npy --out results/
    """
    _import_lazily("diagonalize").run_jadoc(options)


@click.command()
@file_options
@weights_option
@diagonalization_options
@click.option(
    "--drop-noise/--no-drop-noise",
    default=True,
    show_default=True,
    help="Treat low-variance stationary white noise, such as rounding error, as null space.",
)
def ajd(**options: Any) -> None:
    """Separate sources: as jadoc, but the basis need not be orthogonal.

    Example: mbgpu ajd covariances.npy --out results/
    """
    _import_lazily("diagonalize").run_ajd(options)


@click.command()
@file_options
@fit_options
@click.option(
    "--compositional",
    type=click.Choice(["both", "x", "y", "none"]),
    default="both",
    show_default=True,
    help="Which blocks are compositions.",
)
@click.option(
    "--constraint",
    type=click.Choice(["auto", "both", "x"]),
    default="auto",
    show_default=True,
    help="The blocks whose scores are uncorrelated; auto means both if y is a composition with "
    "enough parts.",
)
@click.option(
    "--folds",
    type=click.IntRange(2),
    default=10,
    show_default=True,
    help="Number of cross-validation folds.",
)
@click.option(
    "--permutations",
    type=click.IntRange(0),
    default=0,
    help="Run a permutation test with this number of permutations.",
)
@compute_options
def pls(**options: Any) -> None:
    """PLS between compositions: the first file, x, predicts the second, y.

    Example: mbgpu pls texture.csv elements.csv --metadata sites.csv --out results/
    """
    _import_lazily("fit").run_pls(options)


@click.command("block-plsda")
@file_options
@make_label_options(required=True)
@click.option(
    "--rule",
    type=click.Choice(["vote", "average"]),
    help="How the blocks' predictions are combined.  [default: vote]",
)
@supervised_options
def block_plsda(**options: Any) -> None:
    """Predict classes from a few markers in each block (DIABLO).

    Example: mbgpu block-plsda mrna.csv protein.csv --metadata samples.csv --labels subtype --out r/
    """
    _import_lazily("fit").run_block_pls("BlockPLSDA", "Block PLS-DA", options)


@click.command("block-pls")
@file_options
@make_response_option(required=True)
@click.option(
    "--rule",
    type=click.Choice(["joint", "average"]),
    help="How the blocks' predictions are combined.  [default: joint]",
)
@supervised_options
def block_pls(**options: Any) -> None:
    """Predict numeric responses from a few markers in each block.

    Example: mbgpu block-pls mrna.csv protein.csv --metadata samples.csv --response bmi --out r/
    """
    _import_lazily("fit").run_block_pls("BlockPLS", "Block PLS", options)


@click.command()
@click.argument("model", type=EXISTING_PATH)
@file_options
@click.option(
    "--block", multiple=True, metavar="NAME", help="Each file's fitted block, if ambiguous."
)
@metadata_options
@make_label_options(required=False)
@make_response_option(required=False)
@compute_options
def apply(**options: Any) -> None:
    """Project or predict new samples with a saved model.

    Example: mbgpu apply results/model.npz new_mrna.csv --out new/
    """
    _import_lazily("apply").run_apply(options)


COMMANDS = [
    gsvd,
    sca,
    disco,
    sca_ind,
    hogsvd,
    common_factors,
    jadoc,
    ajd,
    pls,
    block_plsda,
    block_pls,
    apply,
]
