"""The Triton path. Each module mirrors the torch path's module of that name, which documents the contract.

Triton is not installed on every platform, so nothing outside imports this package until it is wanted. No
function here waits for the device. Lengths are read from device tensors, and grids and tile sizes follow
tensor shapes or lengths rounded up to a power of two, so a pass has few distinct launch shapes.
"""
