"""Stubs of the gRPC package `foretell.v1`, generated from proto/ by `make proto`."""
