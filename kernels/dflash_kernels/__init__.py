"""Kernels: tensors in, tensors out. This package imports nothing from `dflash_engine`."""
