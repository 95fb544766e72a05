"""`make test-gpu`: all tests and timings of the CUDA path, with no network and no downloaded model."""
