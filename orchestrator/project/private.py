"""Which of the user's files stay out of a sandbox by default."""

import re
from pathlib import Path

from fumehood.orchestrator.project.git import git, names

_ENV = re.compile(r"\.envrc|\.env([._-].*)?|.*\.env")
_TEMPLATE = re.compile(
    r".*[._-](example|sample|template|dist)(\.env)?|(example|sample|template)\.env"
)
_KEY_NAME = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk|jks|keystore)")
_CREDENTIALS = (
    ".netrc",
    "_netrc",
    ".git-credentials",
    ".pypirc",
    ".pgpass",
    ".ssh",
    ".aws",
    ".gnupg",
)
_KEY_TEXT = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+([A-Za-z0-9+/]{16}|[\w-]+: )"
)
_NPM_TOKEN = re.compile(rb"_(auth|authToken|password) *= *[^$\s]")
_SNIFFED = 64 * 1024

# Settings that a repository needs. Any other may hold a token or name a program.
_PLAIN_SETTING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|worktree|autocrlf|eol|sparsecheckout)"
    r"|extensions\.\w+|user\.(name|email)|(remote|submodule)\..*\.(url|fetch|active|promisor)"
    r"|branch\..*\.(remote|merge)"
)
# In git's folder, these record commands as typed, URLs included, or are run by it.
_GIT_TRACES = ("logs", "hooks", "FETCH_HEAD", "worktrees", "credentials", "lfs")


def by_name(name: str, is_folder: bool) -> str | None:
    name = name.lower()
    if name in _CREDENTIALS:
        return "credentials"
    if not is_folder and _ENV.fullmatch(name) and not _TEMPLATE.fullmatch(name):
        return "environment file"
    return "private key" if _KEY_NAME.fullmatch(name) else None


def by_content(path: Path) -> str | None:
    with open(path, "rb") as file:
        return by_start(path.name, file.read(_SNIFFED))


def by_start(name: str, data: bytes) -> str | None:
    """`by_content`, for a file whose first bytes are at hand."""
    start = data[:_SNIFFED]
    if name.lower() == ".npmrc" and _NPM_TOKEN.search(start):
        return "credentials"
    return "private key" if b"PRIVATE KEY" in start and _KEY_TEXT.search(start) else None


def _in_git_folder(root: Path, inside: str) -> bool:
    """Whether a path lies directly in a repository's own folder, or in a submodule's."""
    return ".git" in inside.split("/")[:-1] and (root / inside).with_name("objects").is_dir()


def is_git_trace(root: Path, inside: str) -> bool:
    return inside.rpartition("/")[2] in _GIT_TRACES and _in_git_folder(root, inside)


def is_git_config(root: Path, inside: str) -> bool:
    return inside.rpartition("/")[2].startswith("config") and _in_git_folder(root, inside)


def plain_git_config(path: Path) -> tuple[bytes, bool]:
    """A git configuration with only its plain settings, and whether it may have held a secret."""
    listing = git(path.parent, "config", "--file", path.name, "--no-includes", "--list", "-z")
    lines, held_secret = [], False
    for key, _, value in (entry.partition("\n") for entry in names(listing)):
        plain_key, plain_value = (re.sub(r"(?<=://)[^/]*@|\?.*", "", text) for text in (key, value))
        if _PLAIN_SETTING.fullmatch(key) and plain_key == key:
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            header = f"{section} {_quoted(subsection)}" if subsection else section
            lines.append(f"[{header}]\n\t{name} = {_quoted(plain_value or 'true')}\n")
            held_secret |= plain_value != value
        else:
            held_secret |= not key.startswith("core.")
    return "".join(lines).encode(errors="surrogateescape"), held_secret


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
