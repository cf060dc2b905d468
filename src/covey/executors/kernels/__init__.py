"""Vectorised CPU kernels for few rows and few channels, where the stock ones are poor.

They are compiled on first use where there is a C compiler and AVX2. Elsewhere, or with
COVEY_KERNELS=0, torch's own kernels do the same work.
"""
