"""Tells a tenant's webhook that a run has ended or waits, signed as Standard Webhooks has it."""

import base64
import hashlib
import hmac
import json
import time

import httpx

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.allowlist import Rule, endpoint
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.egress.gate import Egress, Gate
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.tools.result import Failure

_TIMEOUT_SECONDS = 10


def deliver(backend: Backend, run: str, index: str, status: str, milliseconds: str) -> str:
    """Send the news that a run's event at `index` gave it a `status`, at some Unix time.

    Returns why the webhook has not taken it, or "" if it has or if the tenant has none any more.
    """
    tenant = backend.ledger.tenant()
    if not tenant.webhook:
        return ""
    info = backend.runs.info(run)
    news = {
        "type": "run.waiting" if status == "waiting" else "run.ended",
        "tenant": tenant.name,
        "run": run,
        "status": status,
        "event": int(index),
        "at": float(milliseconds) / 1000,
        "labels": info["labels"] if info else {},
    }
    identity = f"{tenant.name} {run} {index} {milliseconds}"
    message_id = f"msg_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    try:
        answer = _post(tenant, message_id, json.dumps(news))
    except (Failure, OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        return str(error) or type(error).__name__
    return "" if httpx.codes.is_success(answer) else f"it answered with the status {answer}"


def _post(tenant: Tenant, message_id: str, body: str) -> int:
    """Send a signed message to a tenant's webhook, and return the status of the answer.

    The address is checked as a sandbox's would be, so a name must resolve to a public address.
    """
    url = httpx.URL(tenant.webhook or "")
    sent_at = str(int(time.time()))
    key = base64.b64decode(tenant.webhook_secret.removeprefix("whsec_"))
    signature = hmac.digest(key, f"{message_id}.{sent_at}.{body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": sent_at,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    gate = Gate([Rule.parse(endpoint(url.host, url.port))], Egress())
    with (
        httpx.Client(transport=GuardedTransport(gate), timeout=_TIMEOUT_SECONDS) as client,
        client.stream("POST", url, content=body, headers=headers) as response,
    ):
        return response.status_code
