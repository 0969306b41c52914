"""This package runs matmuls in narrow number formats, natively or by emulation.

A matmul is a_MK @ b_NK.T, so both operands are cast along K, which the product sums over.
"""
