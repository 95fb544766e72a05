"""The two public ports: gRPC at the front door, and HTTP at the gateway."""
