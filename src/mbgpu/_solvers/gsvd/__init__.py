"""The GSVD of small matrices with leading batch axes, in fixed shapes.

Components are on the last axis, so `c` and `s` are (..., 1, q), and a scalar per problem is
(..., 1, 1). Components beyond a problem's rank are zero and come last. Outside a trace, steps that
no problem in the batch needs are skipped, and the others use only as many columns as needed.
"""
