"""The Triton kernels. Each module mirrors the one of the same name in `torch/`, which documents the contract.

Triton is not installed on every platform, so this package is imported only when it is selected. No kernel's
launcher synchronises with the device. Lengths are read from device tensors, and grids and block sizes follow
tensor shapes or lengths rounded up to a power of two, so a pass has few distinct launch shapes. Triton
launches on the thread's current device, so each launcher first makes that its tensors' device.
"""
