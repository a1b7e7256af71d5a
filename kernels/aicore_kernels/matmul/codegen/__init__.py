"""Generates the tile kernels as LLVM vector code. Requires only llvmlite, so actors start without Numba."""
