"""The shortest correct PyTorch code for a workload, and rapids-singlecell's PCA.

They validate nothing, and neither rotate nor test components. Each takes the workload's arrays on
the device, and returns its summary (see `device_workloads.Workload`) and the other results.
"""

from benchmarks.peers import import_optional

torch = import_optional("torch")


def compute_gsvd(a, b):
    """Use QR and SVD. u2 comes from normalizing, so no sine may be small."""
    basis, upper = torch.linalg.qr(torch.cat([a, b], dim=-2))
    u1, cosines, rotation = torch.linalg.svd(basis[..., : a.shape[-2], :], full_matrices=False)
    u2 = torch.nn.functional.normalize(basis[..., a.shape[-2] :, :] @ rotation.mT, dim=-2)
    return cosines.sum(), u1, u2, upper.mT @ rotation.mT


def compute_hogsvd(*blocks):
    """Use Gram matrices, Cholesky and `eigh`."""
    grams = torch.stack([block.mT @ block for block in blocks])
    lower = torch.linalg.cholesky(grams.sum(0))
    inverse = torch.linalg.inv(lower)
    ridge = 1e-3 * torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    criterion = torch.linalg.inv(inverse @ grams @ inverse.mT + ridge).sum(0)
    rotation = torch.linalg.eigh(criterion).eigenvectors
    specific = [block @ (inverse.mT @ rotation) for block in blocks]
    return specific[0].square().sum(), specific, lower @ rotation


def compute_sca(*blocks, n_components):
    """Use the shorter axis's Gram matrix and `eigh`."""
    if len(blocks[0]) <= sum(block.shape[1] for block in blocks):
        values, vectors = torch.linalg.eigh(sum(block @ block.mT for block in blocks))
        projections = [block.mT @ vectors[:, -n_components:] for block in blocks]
    else:
        concatenated = torch.cat(blocks, dim=1)
        values, vectors = torch.linalg.eigh(concatenated.mT @ concatenated)
        projections = concatenated @ vectors[:, -n_components:]
    return values[-n_components:].sum(), vectors, projections


def fit_sca(*blocks, n_components, scale=False):
    """Run `compute_sca` after the estimators' preprocessing."""
    blocks = [block - block.mean(0) for block in blocks]
    if scale:
        blocks = [block / block.std(0) for block in blocks]
    blocks = [block / (block.norm() * len(blocks) ** 0.5) for block in blocks]
    return compute_sca(*blocks, n_components=n_components)


def fit_sparse_sca(concatenated, n_components):
    """Use `svd_lowrank`, of blocks that are already weighted and concatenated.

    Its `M=` would multiply by the means as a dense matrix. The uncentred matrix's leading subspace
    holds the means and the components, so its small factor is centred instead.
    """
    scores, values, loadings = torch.svd_lowrank(concatenated, n_components + 18, niter=6)
    basis, upper = torch.linalg.qr((scores - scores.mean(0)) * values)
    rotation, values, right = torch.linalg.svd(upper)
    return values[:n_components].square().sum(), basis @ rotation, loadings @ right.mT


def fit_rapids_pca(concatenated, n_components):
    """Run PCA on the input of `fit_sparse_sca`, as a CuPy matrix."""
    data = import_optional("anndata").AnnData(concatenated)
    import_optional("rapids_singlecell").pp.pca(data, n_comps=n_components)
    return data.uns["pca"]["variance"].sum() * (concatenated.shape[0] - 1), data


def compute_pls(x, y, n_components):
    """Run SIMPLS constrained on both sides, by the cross-product and one `eigh` per component."""
    blocks = [block.log() for block in (x, y)]
    for block in blocks:
        block -= block.mean(1, keepdim=True)
        block -= block.mean(0)
    cross = blocks[0].mT @ blocks[1]
    bases = [block.new_zeros((block.shape[1], 0)) for block in blocks]
    total_covariance = 0
    for _ in range(n_components):
        values, vectors = torch.linalg.eigh(cross.mT @ cross)
        total_covariance += values[-1].sqrt() / (len(x) - 1)
        for index, weights in enumerate([cross @ vectors[:, -1:], vectors[:, -1:]]):
            loadings = blocks[index].mT @ (blocks[index] @ weights)
            loadings -= bases[index] @ (bases[index].mT @ loadings)
            bases[index] = torch.cat([bases[index], loadings / loadings.norm()], dim=1)
        cross -= bases[0] @ (bases[0].mT @ cross)
        cross -= (cross @ bases[1]) @ bases[1].mT
    return total_covariance, bases
