"""The server's OpenAPI document, and a self-contained HTML page of it."""

import html
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from onnxpress.runtime.server.served_model import ServedModel

Json = dict[str, Any]
_SERVER_ROUTES = {
    "/v2": "The server's name, version and extensions.",
    "/v2/health/live": "Whether the server runs. It needs no key.",
    "/v2/health/ready": "Whether it takes requests. It needs no key.",
    "/metrics": "Prometheus metrics.",
}
_MODEL_ROUTES = {"": "The model's inputs and outputs.", "/ready": "Whether it is ready.", "/config": "Its batching."}
_ERROR_RESPONSES = {
    "400": "The request does not fit the model.",
    "401": "The API key is missing or wrong.",
    "413": "The body or a tensor is too large.",
    "429": "The model's queue is full.",
    "503": "The server holds too many bytes of requests.",
}
_STYLE = "body{font-family:sans-serif;max-width:56em;margin:2em auto}pre{background:#f4f4f4;padding:1em;overflow:auto}"


def build_document(models: Mapping[str, ServedModel], version: str) -> Json:
    def describe_get(summary: str) -> Json:
        return {"get": {"summary": summary, "responses": {"200": {"description": summary}}}}

    paths = {path: describe_get(summary) for path, summary in _SERVER_ROUTES.items()}
    for name, model in models.items():
        root = f"/v2/models/{quote(name)}"
        paths |= {root + suffix: describe_get(summary) for suffix, summary in _MODEL_ROUTES.items()}
        paths[f"{root}/infer"] = {"post": _describe_inference(model.get_metadata())}
    return {
        "openapi": "3.1.0",
        "info": {"title": "onnxpress: Open Inference Protocol", "version": version},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def render_page(document: Json) -> str:
    def render_tag(name: str, text: str) -> str:
        return f"<{name}>{html.escape(text)}</{name}>"

    title = document["info"]["title"]
    parts = [
        f'<!doctype html><meta charset="utf-8"><style>{_STYLE}</style>',
        render_tag("title", title),
        render_tag("h1", title),
    ]
    parts.append('<p>Also as <a href="openapi.json">openapi.json</a>.</p>')
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parts += [render_tag("h3", f"{method.upper()} {path}"), render_tag("p", operation["summary"])]
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                parts.append(render_tag("pre", json.dumps(schema, indent=2)))
                parts += [
                    render_tag("p", f"{code}: {response['description']}")
                    for code, response in operation["responses"].items()
                ]
    return "\n".join(parts)


def _describe_inference(metadata: Json) -> Json:
    def wrap_schema(schema: Json) -> Json:
        return {"content": {"application/json": {"schema": schema}}}

    def describe_message(role: str, **others: Json) -> Json:
        tensors = {"type": "array", "items": {"oneOf": [_describe_tensor(tensor) for tensor in metadata[role]]}}
        properties = {"id": {"type": "string"}, role: tensors, **others}
        return wrap_schema({"type": "object", "required": [role], "properties": properties})

    names = {"enum": [tensor["name"] for tensor in metadata["outputs"]]}
    requested_outputs = {"type": "array", "items": {"type": "object", "properties": {"name": names}}}
    error = wrap_schema({"type": "object", "properties": {"error": {"type": "string"}}})
    return {
        "summary": f"Run {metadata['name']}. With Inference-Header-Content-Length, raw tensors may follow the JSON.",
        "requestBody": {"required": True, **describe_message("inputs", outputs=requested_outputs)},
        "responses": {"200": {"description": "The outputs.", **describe_message("outputs")}}
        | {status: {"description": description, **error} for status, description in _ERROR_RESPONSES.items()},
    }


def _describe_tensor(tensor: Json) -> Json:
    return {
        "type": "object",
        "required": ["name", "datatype", "shape"],
        "properties": {
            "name": {"const": tensor["name"]},
            "datatype": {"const": tensor["datatype"]},
            "shape": {"type": "array", "description": f"{tensor['shape']}, where -1 is any size"},
            "data": {"type": "array", "description": "The values in row-major order"},
        },
    }
