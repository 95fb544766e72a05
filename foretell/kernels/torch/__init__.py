"""The reference kernels, in plain torch. Their docstrings are the contract of every back end."""
