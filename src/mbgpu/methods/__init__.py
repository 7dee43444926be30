"""The decompositions. Each reduces its blocks, solves a small problem and expands."""
