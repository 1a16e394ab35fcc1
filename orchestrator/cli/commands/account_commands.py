"""Commands that manage who may use a service: tokens, tenants and the audit log."""

import time
from typing import Any, get_args

import click

from fumehood.orchestrator.api import accounts
from fumehood.orchestrator.cli import common, json_flag
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.drawing import amounts
from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.sandbox.contract.tenant import TenantSettings
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT

COMMANDS: list[click.Command] = []
_tenant_flag = click.option("--tenant", metavar="NAME", help="Default: your own.")
_SETTINGS = [name for name in TenantSettings.fields() if name not in ("image", "root")]


@click.group()
def token() -> None:
    """Add, list and revoke the tokens of a service."""


@click.group()
def tenant() -> None:
    """List the tenants of a service, and set what each may use."""


COMMANDS += [token, tenant]


def _date(at: float, with_time: bool = False) -> str:
    """Return a Unix time as a day of UTC, with the time of day if that is wanted."""
    return time.strftime("%Y-%m-%d %H:%M:%S" if with_time else "%Y-%m-%d", time.gmtime(at))


@token.command("add")
@click.argument("name")
@_tenant_flag
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    metavar="|".join(get_args(accounts.Scope)),
    help=f"Default: {', '.join(accounts.DEFAULT_SCOPES)}. Repeatable.",
)
@click.option("--expires", metavar="AGE", help=f"Default: {accounts.DEFAULT_DAYS}d.")
@json_flag.option
def add_token(name: str, tenant: str | None, scopes: tuple[str, ...], expires: str | None) -> None:
    """Make a token for the user NAME, and print it, this once."""
    accounts = connect().accounts
    known = {DEFAULT_TENANT, *(each.name for each in accounts.tenants())}
    made = accounts.add_token(name, tenant=tenant, scopes=scopes or None, expires=expires)
    if not tenant and made.tenant == DEFAULT_TENANT:
        terminal.note("with no --tenant, this token shares your own runs, sandboxes and secrets")
    if made.tenant not in known:
        terminal.note(f"made the new tenant {made.tenant}, which has no limit on spending")
    terminal.note(
        f"the token {made.id} of the tenant {made.tenant} lasts until {_date(made.expires)}"
    )
    terminal.print_result(made.model_dump(), made.token)


@token.command("list")
@json_flag.option
def list_tokens() -> None:
    """List the tokens that have not been revoked."""
    tokens = connect().accounts.tokens()
    rows = [
        (
            each.id,
            each.user,
            each.tenant,
            ",".join(each.scopes),
            "expired" if each.expires < time.time() else _date(each.expires),
        )
        for each in tokens
    ]
    table = terminal.table(("ID", "USER", "TENANT", "SCOPES", "EXPIRES"), rows)
    terminal.print_result([each.model_dump() for each in tokens], table)


@token.command("revoke")
@click.argument("name", metavar="ID|NAME")
@_tenant_flag
@json_flag.option
def revoke_token(name: str, tenant: str | None) -> None:
    """Revoke a token by its id, or all of one user's. Their open streams end."""
    client = connect()
    of_user = [
        each
        for each in client.accounts.tokens()
        if each.user == name and (tenant or each.tenant).lower() == each.tenant
    ]
    if len({each.tenant for each in of_user}) > 1:
        raise click.UsageError(f"several tenants have a user {name}; add --tenant")
    ids = [each.id for each in of_user] or [name]
    for token_id in ids:
        client.accounts.revoke_token(token_id)
    terminal.print_result({"revoked": ids}, "\n".join(ids))


@tenant.command("set")
@click.argument("name")
@click.option("--root/--no-root", default=None, help="Allow root inside, and set-ups.")
@common.flags(TenantSettings, *_SETTINGS)
@json_flag.option
def set_tenant(name: str, **settings: Any) -> None:
    """Make a tenant, or change it. Its policy options are the most that a sandbox may ask.

    A list takes the place of the earlier one, and '' empties it.
    """
    info = connect().accounts.set_tenant(name, **settings)
    text = _tenant_table([info])
    if info.webhook_secret:
        text += f"\nwebhooks are signed with {info.webhook_secret}"
    terminal.print_result(info.model_dump(), text)


@tenant.command("list")
@json_flag.option
def list_tenants() -> None:
    """List the tenants, with what each uses of its quotas."""
    tenants = connect().accounts.tenants()
    terminal.print_result([info.model_dump() for info in tenants], _tenant_table(tenants))


def _tenant_table(tenants: list[accounts.TenantInfo]) -> str:
    """Return a table of what each tenant uses, and what it may."""
    rows = []
    for info in tenants:
        limits = info.settings
        stored = "-" if info.stored_bytes is None else show_size(info.stored_bytes)
        if limits.max_storage is not None:
            stored += f" of {show_size(limits.max_storage)}"
        spent = amounts.dollars(info.spent)
        if limits.max_spending is not None:
            spent += f" of {amounts.dollars(limits.max_spending)}"
        memory = show_size(limits.max_memory) if limits.max_memory else "-"
        sandboxes = f"{info.sandboxes:,} of {limits.max_sandboxes:,}"
        rows.append((info.name, sandboxes, memory, stored, spent, _describe_ceiling(info)))
    return terminal.table(
        ("TENANT", "SANDBOXES", "MEMORY", "STORED", "SPENT", "CEILING"), rows, 400
    )


def _describe_ceiling(info: accounts.TenantInfo) -> str:
    """Return the most that one of a tenant's sandboxes may ask, in words."""
    if info.name == DEFAULT_TENANT:
        return "none"
    values = {name: getattr(info.settings, name) for name in Ceiling.fields()}
    words = Policy.parse({name: value for name, value in values.items() if value}).describe()
    return f"{words}; images {', '.join(info.settings.images)}" if info.settings.images else words


@command(COMMANDS)
@_tenant_flag
@click.option("-n", "--limit", type=click.IntRange(1), help="List only N. Default: 100.")
@click.option("--after", metavar="ID", help="Go on from the last one of an earlier list.")
def audit(tenant: str | None, limit: int | None, after: str | None) -> None:
    """Show who did what through a service, the newest first."""
    entries = connect().accounts.audit(limit, tenant=tenant, after=after)
    rows = [
        (
            each.id,
            _date(each.at, with_time=True),
            each.user or "-",
            each.address,
            each.action,
            each.target or "-",
            each.refused,
        )
        for each in entries
    ]
    header = ("ID", "UTC", "USER", "FROM", "ACTION", "TARGET", "REFUSED")
    terminal.print_result([each.model_dump() for each in entries], terminal.table(header, rows))
