"""gRPC clients with the interface of the in-process pipelines. They need neither torch nor Ray."""
