"""Spans that go to a collector, by OTLP over HTTP. This needs the extra `otel`."""

from __future__ import annotations

from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from pb_runtime.tracing.spans import Spans


class Collector(Spans):
    def __init__(
        self, url: str | None, resource: Mapping[str, str], batching: Mapping[str, int]
    ) -> None:
        """Without a `url`, OpenTelemetry's own variables say where. Raises ValueError."""
        given = {**OTELResourceDetector().detect().attributes, **resource}
        described = Resource.create({SERVICE_NAME: "triton-inference-server", **given})
        self._provider = TracerProvider(ALWAYS_ON, described, shutdown_on_exit=False)
        processor = BatchSpanProcessor(
            OTLPSpanExporter(url),
            max_queue_size=batching["bsp_max_queue_size"],
            schedule_delay_millis=batching["bsp_schedule_delay"],
            max_export_batch_size=batching["bsp_max_export_batch_size"],
        )
        self._provider.add_span_processor(processor)
        super().__init__(self._provider)

    def close(self) -> None:
        """Block until the last spans have been sent, which takes long if nobody answers."""
        self._provider.shutdown()
