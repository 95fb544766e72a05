"""The int8 path for x86 processors: C kernels, which a wheel carries and a checkout compiles on first use."""
