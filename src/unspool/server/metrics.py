"""What `/metrics` reports."""

import os
from collections.abc import Iterable
from functools import cache
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from unspool import __version__
from unspool.message import ProblemKind

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FINISH_REASONS = ("stop", "length", "tool_calls", "abort")
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_DURATIONS = (*_WAITS, 600, 1800)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Metrics:
    """The counters of one app. Those with labels are functions of them, which remember each series."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"unspool_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"unspool_{name}_seconds", text, labels, buckets=buckets, registry=registry)

        self.active = Gauge(
            "unspool_active_requests", "Requests under way.", registry=registry, multiprocess_mode="livesum"
        )
        self.requests = cache(counter("requests", "Requests that have ended.", "endpoint", "status").labels)
        self.duration = cache(
            histogram("request_duration", "From a request's arrival to its end.", _DURATIONS, "endpoint").labels
        )
        self.first_token = histogram("time_to_first_token", "From arrival to a choice's first token.", _WAITS)
        self.between_tokens = histogram("time_between_tokens", "A choice's mean, after its first token.", _GAPS)
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts and inputs.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that the engine had in its cache.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated.")
        self.choices = cache(counter("choices", "Choices that have ended.", "finish_reason").labels)
        self.tool_calls = counter("tool_calls", "Complete tool calls.")
        self.problems = cache(counter("parse_problems", "Places where the model left its format.", "kind").labels)
        self.not_stored = counter("responses_not_stored", "Responses that were to be stored, and were not.")
        # An alert on a rate needs its series to start at 0.
        for kind in get_args(ProblemKind):
            self.problems(kind)
        for reason in _FINISH_REASONS:
            self.choices(reason)

    def report(self, *, engine_is_up: bool, store_is_up: bool) -> bytes:
        """With several workers, whichever is asked reports the sum of all."""
        counted = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            counted = CollectorRegistry()
            multiprocess.MultiProcessCollector(counted)  # type: ignore[no-untyped-call]
        info = GaugeMetricFamily("unspool_info", "What is served.", labels=["model", "version"])
        info.add_metric([self._model_name, __version__], 1)
        engine = GaugeMetricFamily("unspool_engine_up", "1 if the engine is ready.", engine_is_up)
        store = GaugeMetricFamily("unspool_store_up", "1 if the store of responses answers.", store_is_up)
        return generate_latest(_Families([*counted.collect(), info, engine, store]))


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
