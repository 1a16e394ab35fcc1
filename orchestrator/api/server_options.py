"""The options of `fumehood serve`."""

from typing import Annotated

from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import duration, number, text


class ServerOptions(Options):
    """All that `fumehood serve` is told."""

    host: Annotated[str, Option(text, "ADDRESS", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Option(number(0, 65535, whole=True), "N", "With 0, any that is free.", "8710")
    ] = 8710
    tls_cert: Annotated[str | None, Option(text, "FILE", "Serve HTTPS with this certificate.")] = (
        None
    )
    tls_key: Annotated[str | None, Option(text, "FILE", "That certificate's private key.")] = None
    domain: Annotated[
        str | None,
        Option(
            text,
            "NAME[:PORT]",
            "A port of an E2B sandbox is at PORT-ID.NAME.",
            "localhost, with this server's port",
        ),
    ] = None
    session_timeout: Annotated[
        float,
        Option(duration, "AGE", "Delete a silent client's unnamed sandboxes after so long.", "10m"),
    ] = 600.0
