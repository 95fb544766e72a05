"""One front door's Prometheus metrics, for its own calls and for what the replicas have reported to it."""

import math
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from foretell.services.hop import About, Report

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, applications: Iterable[str]) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"foretell_{name}", text, ["application", *labels], registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            names = ["application", *labels]
            return Histogram(f"foretell_{name}_seconds", text, names, registry=registry, buckets=_SECONDS)

        self._ready, self._kv_rows = (
            Gauge(f"foretell_{name}", text, ["application"], registry=registry)
            for name, text in (("ready", "Whether a replica answers."), ("kv_rows", "In use in one replica."))
        )
        self.streams = Gauge("foretell_streams", "Calls that are open.", ["application"], registry=registry)
        self.calls = counter("calls", "Calls that have ended, by gRPC status.", "code")
        self._counters = {
            "tokens": counter("tokens", "Tokens generated."),
            "passes": counter("passes", "Forward passes of the target model."),
            "fallbacks": counter(
                "fallbacks", "Utterances that needed a retry, or lost their fusion.", "kind"
            ),
            "deadline_misses": counter("deadline_misses", "Chunks that a deadline cut short or emptied."),
        }
        self._histograms = {
            "queue": histogram("queue", "From a job's submission to its first step on the model's thread."),
            "latency": histogram("latency", "From an input's arrival at a replica to its result.", "event"),
        }
        for application in applications:
            self.streams.labels(application)
            self.record(application, [(name, "", 0) for name in ("tokens", "passes", "deadline_misses")])

    def record(self, application: str, reports: Iterable[Report]) -> None:
        for name, label, value in reports:
            labels = filter(None, (application, label))
            if name in self._counters:
                self._counters[name].labels(*labels).inc(value)
            else:
                self._histograms[name].labels(*labels).observe(value)

    def render(self, answers: Mapping[str, About | None]) -> bytes:
        for application, about in answers.items():
            self._ready.labels(application).set(about is not None)
            self._kv_rows.labels(application).set(math.nan if about is None else about.kv_rows)
        return generate_latest(self._registry)
