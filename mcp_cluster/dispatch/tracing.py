"""OpenTelemetry spans, for processes that have set up a tracer provider. Others run none of this."""

import sys

from mcp_cluster.declare.request import McpRequest
from mcp_cluster.dispatch.dispatcher import Dispatcher
from mcp_cluster.dispatch.listen import Listen
from mcp_cluster.dispatch.site import Site
from mcp_cluster.protocol.errors import McpError
from mcp_cluster.protocol.jsonrpc import Json


def make_dispatcher(site: Site) -> Dispatcher:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return Dispatcher(site)
    return TracedDispatcher(site)


class TracedDispatcher(Dispatcher):
    async def dispatch(self, request: McpRequest) -> Json | Listen:
        from opentelemetry import propagate, trace

        fields = request._params["_meta"]
        carrier = {key: fields[key] for key in ("traceparent", "tracestate") if type(fields.get(key)) is str}
        with trace.get_tracer("mcp_cluster").start_as_current_span(
            request.method if request.method in self._methods else "unknown method",
            propagate.extract(carrier) if carrier else None,
            trace.SpanKind.SERVER,
            {"mcp.method.name": request.method[:100]},
            record_exception=False,
        ) as span:
            try:
                return await super().dispatch(request)
            except McpError as error:
                span.set_attribute("error.type", str(error.code))
                raise
