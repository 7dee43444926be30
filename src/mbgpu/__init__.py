"""What several data blocks have in common and what sets them apart, on any array library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mbgpu._backends import asarray, memory_budget, to_numpy
from mbgpu._blocks.logratio import clr, clr_inverse
from mbgpu._blocks.validation import stream
from mbgpu._types import (
    Convergence,
    ConvergenceWarning,
    DataWarning,
    DeviceMemoryError,
    FactorizationError,
    Progress,
    RankWarning,
)
from mbgpu.methods.ajd import ajd
from mbgpu.methods.common_factors import common_factors
from mbgpu.methods.disco import disco
from mbgpu.methods.gsvd import gsvd, gsvdvals
from mbgpu.methods.hogsvd import hogsvd
from mbgpu.methods.jadoc import jadoc
from mbgpu.methods.pls import compositional_pls
from mbgpu.methods.rotation import rotate_to_target
from mbgpu.methods.sca import sca
from mbgpu.methods.sca_ind import sca_ind

if TYPE_CHECKING:
    import mbgpu.plot as plot
    from mbgpu.estimators import (
        GSVD,
        HOGSVD,
        SCA,
        SOBI,
        BlockPLS,
        BlockPLSDA,
        CommonFactors,
        CompositionalPLS,
        DiscoSCA,
        SCAInd,
        associations,
    )
    from mbgpu.io.model import load, save
    from mbgpu.io.scverse import annotate

__version__ = "0.1.0"

__all__ = [
    "GSVD",
    "HOGSVD",
    "SCA",
    "SOBI",
    "BlockPLS",
    "BlockPLSDA",
    "CommonFactors",
    "CompositionalPLS",
    "Convergence",
    "ConvergenceWarning",
    "DataWarning",
    "DeviceMemoryError",
    "DiscoSCA",
    "FactorizationError",
    "Progress",
    "RankWarning",
    "SCAInd",
    "ajd",
    "annotate",
    "asarray",
    "associations",
    "clr",
    "clr_inverse",
    "common_factors",
    "compositional_pls",
    "disco",
    "gsvd",
    "gsvdvals",
    "hogsvd",
    "jadoc",
    "load",
    "memory_budget",
    "plot",
    "rotate_to_target",
    "save",
    "sca",
    "sca_ind",
    "stream",
    "to_numpy",
]


def __getattr__(name: str) -> Any:
    """What needs scikit-learn, pandas or Matplotlib is imported on first use."""
    if name == "plot":
        return import_module("mbgpu.plot")
    if name in __all__:
        homes = {"annotate": "io.scverse", "load": "io.model", "save": "io.model"}
        return getattr(import_module(f"mbgpu.{homes.get(name, 'estimators')}"), name)
    raise AttributeError(f"module 'mbgpu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
