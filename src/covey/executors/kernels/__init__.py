"""A vectorised CPU kernel for pooled convolutions with few channels, where the stock ones are poor.

It is compiled on first use where there is a C compiler and AVX2. Elsewhere, or with
COVEY_KERNELS=0, torch's own kernels do the same work.
"""
