"""The int8 path for x86 processors: C kernels, compiled on first use for the processor at hand."""
