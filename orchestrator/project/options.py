"""The options that say what goes into a sandbox."""

from fumehood.sandbox.options import Option, strings, switch

INPUTS = {
    "inputs": Option(strings, (), "PATH", "Copy a folder or a file into /workspace.", alias="in"),
    "in_secrets": Option(switch, False, "", "Also copy .env files, private keys and credentials."),
}
