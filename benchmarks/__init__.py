"""Benchmarks. Each compares its sides within one run."""

import foretell  # noqa: F401 - before any peer imports ONNX Runtime, so that its telemetry is off
