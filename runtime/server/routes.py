"""Every route except inference: health, metadata, metrics and API documentation."""

from collections.abc import Callable, Mapping
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from onnxpress.runtime.server import openapi
from onnxpress.runtime.server.protocol import quote_value
from onnxpress.runtime.server.served_model import ServedModel, ServerMetrics

HEALTH_ROUTES = {"/v2/health/live": {"live": True}, "/v2/health/ready": {"ready": True}}


def build_routes(models: Mapping[str, ServedModel], metrics: ServerMetrics, version: str) -> Starlette:
    """Models load before the server listens, so the readiness routes are constant."""

    def make_static_route(path: str, response: Response) -> Route:
        async def respond(request: Request) -> Response:
            return response

        return Route(path, respond)

    def make_model_routes(suffix: str, describe: Callable[[ServedModel], Any], method: str = "GET") -> list[Route]:
        async def respond(request: Request) -> Response:
            name = request.path_params["model"]
            requested_version = request.path_params.get("version", "1")
            if name not in models:
                raise HTTPException(404, f"no model is named {quote_value(name)}; there is {', '.join(models)}")
            if requested_version != "1":
                raise HTTPException(404, f"{name} has version 1 only, not {quote_value(requested_version)}")
            return JSONResponse(describe(models[name]))

        version_paths = ("", "/versions/{version}")
        return [
            Route(f"/v2/models/{{model}}{version_path}{suffix}", respond, methods=[method])
            for version_path in version_paths
        ]

    async def export_metrics(request: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def handle_error(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    document = openapi.build_document(models, version)
    routes = [
        *(make_static_route(path, JSONResponse(state)) for path, state in HEALTH_ROUTES.items()),
        make_static_route(
            "/v2",
            JSONResponse(
                {"name": "onnxpress", "version": version, "extensions": ["binary_tensor_data", "classification"]}
            ),
        ),
        *make_model_routes("", ServedModel.get_metadata),
        *make_model_routes("/ready", lambda model: {"name": model.name, "ready": True}),
        *make_model_routes("/config", ServedModel.get_config),
        *make_model_routes(
            "/infer", ServedModel.get_metadata, "POST"
        ),  # Only a request for an unknown model gets this far.
        Route("/metrics", export_metrics),
        make_static_route("/openapi.json", JSONResponse(document)),
        make_static_route("/docs", HTMLResponse(openapi.render_page(document))),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: handle_error})
