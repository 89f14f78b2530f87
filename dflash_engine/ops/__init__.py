"""The tensor operations of a pass: one plain definition each, and the kernels that replace them."""
