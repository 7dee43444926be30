"""scikit-learn estimators: the methods with preprocessing, labels and model choice."""

from mbgpu.estimators.association import associations
from mbgpu.estimators.decomposition import GSVD, HOGSVD, SCA, CommonFactors, DiscoSCA, SCAInd
from mbgpu.estimators.pls import CompositionalPLS
from mbgpu.estimators.sobi import SOBI
from mbgpu.estimators.supervised.block_pls import BlockPLS, BlockPLSDA

__all__ = [
    "GSVD",
    "HOGSVD",
    "SCA",
    "SOBI",
    "BlockPLS",
    "BlockPLSDA",
    "CommonFactors",
    "CompositionalPLS",
    "DiscoSCA",
    "SCAInd",
    "associations",
]
