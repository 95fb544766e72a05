"""The int8 back end for x86: C kernels, which a wheel carries and a checkout compiles on first use."""
