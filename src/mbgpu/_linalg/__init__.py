"""Linear algebra on arrays and blocks: SVD, Lanczos iteration and orthogonalization."""
