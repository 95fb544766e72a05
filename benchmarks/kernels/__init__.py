"""The Triton kernels against masked SDPA and the torch path, with random weights."""
