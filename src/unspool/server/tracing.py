"""A span for each request, if OpenTelemetry's variables ask for traces. It needs the extra `otel`."""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from unspool import __version__
from unspool.errors import InputError
from unspool.server.log import logger
from unspool.server.origins import RawHeaders

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def open_tracer() -> "Tracer | None":
    """The tracer that the environment describes, or None if it names no exporter and no endpoint."""
    names = _exporter_names()
    if not names:
        return None
    try:
        return Tracer(names)
    except ModuleNotFoundError:
        # The variables may be set for every program on the machine, so this is no reason not to serve.
        logger.warning("OTEL_* asks for traces, which need the extra `otel`: pip install '.[otel]' in a clone.")
    except InputError as error:
        logger.warning("%s", error)
    return None


class Tracer:
    """Makes spans with a provider of its own, which reads the sampler, the resource and the batching from OTEL_*."""

    def __init__(self, exporter_names: list[str]) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = [_exporter(name) for name in exporter_names]
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "unspool"}))
        self._provider = TracerProvider(resource=resource)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("unspool", __version__)
        self._propagate, self._trace = propagate, trace

    def start(self, method: str, headers: RawHeaders) -> tuple["Span", RawHeaders]:
        """Start a request's span under the client's. The headers returned, for the engine, name it as parent."""
        parent = self._propagate.extract({name.decode("latin-1"): value.decode("latin-1") for name, value in headers})
        span = self._tracer.start_span(method, parent, self._trace.SpanKind.SERVER)
        carrier: dict[str, str] = {}
        self._propagate.inject(carrier, self._trace.set_span_in_context(span, parent))
        own = {name.lower().encode(): value.encode() for name, value in carrier.items()}
        return span, [*(header for header in headers if header[0] not in own), *own.items()]

    def end(self, span: "Span", name: str, attributes: Mapping[str, Any]) -> None:
        span.update_name(name)
        span.set_attributes(attributes)
        if "error.type" in attributes:
            span.set_status(self._trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    has_endpoint = _otlp_setting("ENDPOINT") is not None
    given = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    return [name for name in given.lower().replace(",", " ").split() if name != "none"]


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None


def _exporter(name: str) -> Any:
    if name == "otlp":
        protocol = (_otlp_setting("PROTOCOL") or "http/protobuf").strip()
        name = _OTLP_EXPORTERS.get(protocol, protocol)
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry_point.load()()
    raise InputError(f"There will be no traces, since OpenTelemetry's exporter {name!r} is not installed.")
