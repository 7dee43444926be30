"""The solvers of `mbgpu.jadoc` and `mbgpu.ajd`.

Both find a matrix B that makes every D_k = B C_k B^H nearly diagonal, for K Hermitian matrices C_k
of size N. B is unitary in `jadoc`, where it is named `rotation`, and invertible in `ajd`, where it
is named `unmixing`. A matrix is active if it is nonzero and has a positive weight.
"""
