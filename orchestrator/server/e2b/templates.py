"""E2B's templates and snapshots. Each is a parked sandbox, which new ones are forks of."""

import re
import secrets
import time

import pydantic

from fumehood.orchestrator.server.e2b import lifetimes
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput, Missing

# Unless a tenant builds its own of these names, they stand for the default image.
CODE_INTERPRETER = "code-interpreter-v1"
_BUILT_IN = ("base", CODE_INTERPRETER)
_DEFAULT_TAG = "default"
_NAME = re.compile(r"[\w.-]{1,100}(:[\w.-]{1,100})?", re.ASCII)
_MAX_TEMPLATES = 10_000


class Template(Model):
    """One version of a template, or a snapshot."""

    id: str
    # This is the named sandbox that has its files. A built-in template has none.
    sandbox: str = ""
    # Each is a name, a colon and a tag.
    names: list[str] = pydantic.Field(default_factory=list)
    # A snapshot has the id of the sandbox that it was taken of.
    snapshot_of: str = ""
    user: str = lifetimes.USER
    cwd: str = lifetimes.HOME
    created: float = pydantic.Field(default_factory=time.time)


def first_policy() -> Policy:
    """Return the policy of a sandbox that starts from an image, before any request changes it."""
    fields = {"workdir": lifetimes.HOME, "account": lifetimes.USER, "env": {"HOME": lifetimes.HOME}}
    return Policy.parse(fields)


def new_id() -> str:
    """Return a random id for a template."""
    return f"t{secrets.token_hex(10)}"


def tagged(name: str) -> str:
    """Return a template's name in lower case, with its tag. Raises `InvalidInput`."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{quoted(name)} cannot name a template: use letters, digits, '_', '.' and '-'"
        )
    return name.lower() if ":" in name else f"{name.lower()}:{_DEFAULT_TAG}"


def all_of(backend: Backend) -> list[Template]:
    """Return a tenant's templates and snapshots, the newest first."""
    stored = map(Template.parse, backend.e2b.all("template").values())
    return sorted(stored, key=lambda template: -template.created)


def find(backend: Backend, name: str) -> Template | None:
    """Return the template that has a name or an id, with or without a tag, or None."""
    bare_name = name.partition(":")[0]
    if fields := backend.e2b.find("template", bare_name):
        return Template.parse(fields)
    if alias := backend.e2b.find("alias", tagged(name)):
        fields = backend.e2b.find("template", alias["template"])
        return Template.parse(fields) if fields else None
    return Template(id=bare_name) if bare_name in _BUILT_IN else None


def get(backend: Backend, name: str) -> Template:
    """Return a template as `find` does. Raises `Missing` if there is none."""
    template = find(backend, name)
    if not template or (template.sandbox and not backend.sandboxes.find(template.sandbox)):
        raise Missing(f"the template {quoted(name)} was not found; build it on this server")
    return template


def publish(backend: Backend, template: Template) -> None:
    """Store a template. One that loses its last name to this one is deleted."""
    with backend.lock("e2b-templates", "waiting for another change of a template"):
        earlier = all_of(backend)
        if len(earlier) >= _MAX_TEMPLATES:
            raise InvalidInput(f"a tenant may have {_MAX_TEMPLATES:,} templates; delete some")
        backend.e2b.store("template", template.id, template.model_dump())
        for name in template.names:
            backend.e2b.store("alias", name, {"template": template.id})
        for other in earlier:
            kept = [name for name in other.names if name not in template.names]
            if kept != other.names and (kept or other.snapshot_of):
                backend.e2b.store("template", other.id, other.replace(names=kept).model_dump())
            elif kept != other.names:
                delete(backend, other.replace(names=[]))


def delete(backend: Backend, template: Template) -> None:
    """Delete a template with its names. The sandboxes that started from it keep their files."""
    for name in template.names:
        backend.e2b.delete("alias", name)
    backend.e2b.delete("template", template.id)
    lifetimes.remove_named(backend, template.sandbox)
