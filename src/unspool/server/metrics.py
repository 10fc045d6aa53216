"""What `/metrics` reports."""

import os
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from unspool.message import ProblemKind

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "unspool_requests", "Requests that have ended.", ["endpoint", "status"], registry=registry
        )
        self.active = Gauge(
            "unspool_active_requests", "Requests under way.", registry=registry, multiprocess_mode="livesum"
        )
        self.prompt_tokens = Counter("unspool_prompt_tokens", "Tokens in prompts and inputs.", registry=registry)
        self.completion_tokens = Counter("unspool_completion_tokens", "Tokens generated.", registry=registry)
        self.first_token = Histogram(
            "unspool_time_to_first_token_seconds",
            "From a request's arrival to a choice's first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.problems = Counter(
            "unspool_parse_problems", "Places where the model left its format.", ["kind"], registry=registry
        )
        for kind in get_args(ProblemKind):
            self.problems.labels(kind)

    def report(self) -> bytes:
        """With several workers, whichever is asked reports the sum of all."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
