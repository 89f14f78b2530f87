"""x86-64 kernels, compiled in the process by LLVM, so they need no compiler on the machine."""
