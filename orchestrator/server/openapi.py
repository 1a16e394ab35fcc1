"""Describes the routes as an OpenAPI document, from the same models that check their fields."""

import functools
import importlib.metadata
from typing import Any

import pydantic

from fumehood.orchestrator.api.http.routes import ROUTES, Route
from fumehood.orchestrator.api.http.wire_errors import ErrorReply
from fumehood.sandbox.config.models import adapter
from fumehood.tools.result import Json

_JSON = "application/json"
_SCHEMAS = "#/components/schemas/"
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same request with the same key is carried out only once in ten minutes.",
    "schema": {"type": "string"},
}


@functools.cache
def document() -> Json:
    """Return the OpenAPI document. It has no WebSocket routes, which OpenAPI cannot describe."""
    routes = {action: route for action, route in ROUTES.items() if route.method != "WEBSOCKET"}
    kinds = {ErrorReply, *(kind for each in routes.values() for kind in (each.request, each.reply))}
    inputs = [(kind, "validation", adapter(kind)) for kind in sorted(kinds - {None}, key=repr)]
    found, shared = pydantic.TypeAdapter.json_schemas(inputs, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, Json] = {}
    for action, route in routes.items():
        operation = _operation(action, route, schemas, shared["$defs"])
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "fumehood", "version": importlib.metadata.version("fumehood")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": shared["$defs"],
        },
    }


def _operation(action: str, route: Route, schemas: dict[Any, Json], shared: Json) -> Json:
    """Return the description of one route. `shared` has the schemas that `schemas` refer to."""
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.parameters
    ]
    if route.repeat != "free":
        parameters.append(_KEY_HEADER)
    operation: Json = {
        "operationId": action,
        "summary": route.summary,
        "description": f"The token needs the scope `{route.scope}`." if route.scope else "",
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": _reply_content(route, schemas)},
            "default": {
                "description": "Failed.",
                "content": {_JSON: {"schema": schemas[ErrorReply]}},
            },
        },
    }
    if route.request and route.has_query:
        model = shared[schemas[route.request]["$ref"].removeprefix(_SCHEMAS)]
        for name, schema in model["properties"].items():
            is_required = name in model.get("required", ())
            parameters.append(
                {"name": name, "in": "query", "required": is_required, "schema": schema}
            )
    elif route.request:
        operation["requestBody"] = {"content": {_JSON: {"schema": schemas[route.request]}}}
    if route.takes:
        operation["requestBody"] = {"content": {route.takes: {"schema": {"type": "string"}}}}
    return operation


def _reply_content(route: Route, schemas: dict[Any, Json]) -> Json:
    """Return the media type and the schema of a route's reply."""
    if route.gives:
        return {route.gives: {}}
    schema = schemas.get(route.reply, {"type": "object"})
    if route.field:
        fields = {route.field: schema}
        if route.cursor:
            fields["next"] = {"type": ["string", "null"], "description": "Give this as `after`."}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
    return {_JSON: {"schema": schema}}
