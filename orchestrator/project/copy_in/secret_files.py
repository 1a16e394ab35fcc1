"""Recognises the user's secret files, which stay out of a sandbox by default."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from fumehood.orchestrator.project.git.command import git, split_names

# This says which secrets to let in: all (True), none (False), or those at the given paths.
Secrets = bool | Sequence[str]

_ENV = re.compile(r"\.envrc|\.env([._-].*)?|.*\.env")
_TEMPLATE = re.compile(
    r".*[._-](example|sample|template|dist)(\.env|\.tfvars)?|(example|sample|template)\.(env|tfvars)"
)
_KEY_NAME = re.compile(r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk|jks|keystore)")
_CREDENTIALS = """
    .netrc _netrc .git-credentials .pypirc .pgpass .pg_service.conf .my.cnf .mylogin.cnf .ssh .aws
    .azure .gnupg .password-store .s3cfg .boto .passwd-s3fs .dockercfg .vault-token .vault_pass*
    .vault-password* .dev.vars .dev.vars.* .htpasswd .terraformrc .databrickscfg .sentryclirc
    .secrets .secrets.toml .claude.json kubeconfig *.kubeconfig *.tfstate *.tfstate.* *.tfvars
    *.tfvars.json credentials.tfrc.json application_default_credentials.json client_secret*.json
    rclone.conf *.kdbx *.ovpn .kube/config .kube/cache .docker/config.json containers/auth.json
    .config/gcloud gcloud/*credentials* gcloud/*.db gh/hosts.yml glab-cli/config.yml .config/hub
    doctl/config.yaml .cargo/credentials* .gem/credentials gem/credentials .streamlit/secrets.toml
    config/master.key credentials/*.key .claude/.credentials.json .codex/auth.json
    .composer/auth.json .m2/settings-security.xml huggingface/token .kaggle/kaggle.json .oci/config
    .fly/config.yml .netlify/config.json .pulumi/credentials.json pypoetry/auth.toml
"""
_NAME_PATTERNS = [pattern for pattern in _CREDENTIALS.split() if "/" not in pattern]
_PATH_PATTERNS = [pattern for pattern in _CREDENTIALS.split() if "/" in pattern]
_NAME = re.compile("|".join(map(fnmatch.translate, _NAME_PATTERNS)))
_NAME_IN_FOLDER = re.compile("|".join(map(fnmatch.translate, _PATH_PATTERNS)))
_KEY_TEXT = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+([A-Za-z0-9+/]{16}|[\w-]+: )"
)
# Projects also commit these settings files, so one is a secret only if it has a token in it. A
# value that names a variable is no token.
_SETTINGS = {
    *(".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "pip.conf", "pip.ini", ".condarc"),
    *("gradle.properties", "nuget.config", "settings.xml", "auth.json", ".gemrc"),
}
_TOKEN = re.compile(
    rb'(?i)(_auth|auth_?token|authident|password|token|secret)(" value)?'
    rb"""["']? *[=:> ] *["']?(?!\$|false)[\w+/-]{4}"""
    rb"|://[^/\s:@$]+:[^/\s@$]+@"
)
# This many bytes at the start of a file are searched for secrets.
_SNIFFED_BYTES = 64 * 1024

# A repository needs these settings. Any other may hold a token or name a program.
_PLAIN_SETTING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|worktree|autocrlf|eol|sparsecheckout)"
    r"|extensions\.(?!relativeworktrees)\w+"
    r"|user\.(name|email)|lfs\.repositoryformatversion|(remote|submodule)\..*\.(url|fetch|active|promisor)"
    r"|branch\..*\.(remote|merge)"
)
# In git's folder, these record commands as typed, URLs included, or are run by it.
_GIT_TRACES = ("logs", "hooks", "FETCH_HEAD", "worktrees", "credentials", "lfs", "git-crypt")


def secret_kind_by_name(path: str, is_folder: bool) -> str | None:
    """Return the kind of secret that the last two parts of a path suggest, or else None."""
    parts = path.lower().rsplit("/", 2)
    name = parts[-1]
    if _NAME.match(name) or _NAME_IN_FOLDER.match("/".join(parts[-2:])):
        return None if _TEMPLATE.fullmatch(name) else "credentials"
    if not is_folder and _ENV.fullmatch(name) and not _TEMPLATE.fullmatch(name):
        return "environment file"
    return "private key" if _KEY_NAME.fullmatch(name) else None


def secret_kind_by_content(path: Path) -> str | None:
    """Read the start of a file, and return the kind of secret found there, or else None."""
    with open(path, "rb") as file:
        return secret_kind_by_start(str(path), file.read(_SNIFFED_BYTES))


def secret_kind_by_start(path: str, data: bytes) -> str | None:
    """Return the kind of secret found in `data`, the first bytes of a file, or else None."""
    start = data[:_SNIFFED_BYTES]
    name = path.rpartition("/")[2].lower()
    is_settings = name in _SETTINGS or path.lower().endswith(".bundle/config")
    if is_settings and _TOKEN.search(start):
        return "credentials"
    return "private key" if b"-----BEGIN" in start and _KEY_TEXT.search(start) else None


def _in_git_folder(root: Path, path: str) -> bool:
    """Return whether a path below `root` lies directly in a git folder, a submodule's included."""
    return ".git" in path.split("/")[:-1] and (root / path).with_name("objects").is_dir()


def is_git_trace(root: Path, path: str) -> bool:
    """Return whether a path below `root` is a part of a git folder that stays out by default.

    Such parts, like logs and hooks, record commands as they were typed, or are run by git.
    """
    return path.rpartition("/")[2] in _GIT_TRACES and _in_git_folder(root, path)


def is_git_config(root: Path, path: str) -> bool:
    """Return whether a path below `root` is a configuration file in a git folder."""
    return path.rpartition("/")[2].startswith("config") and _in_git_folder(root, path)


def plain_git_config(path: Path) -> tuple[bytes, bool]:
    """Strip a git configuration file down to the settings that a repository needs.

    Returns the new content, and whether what was dropped may have included a secret.
    """
    listing = git(path.parent, "config", "--file", path.name, "--no-includes", "--list", "-z")
    lines = []
    may_have_secret = False
    for entry in split_names(listing):
        key, has_value, value = entry.partition("\n")
        if _PLAIN_SETTING.fullmatch(key) and _without_url_credentials(key) == key:
            plain_value = _without_url_credentials(value)
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            header = f"{section} {_quoted(subsection)}" if subsection else section
            lines.append(
                f"[{header}]\n\t{name} = {_quoted(plain_value if has_value else 'true')}\n"
            )
            if plain_value != value:
                may_have_secret = True
        elif not key.startswith("core."):
            may_have_secret = True
    return "".join(lines).encode(errors="surrogateescape"), may_have_secret


def _without_url_credentials(text: str) -> str:
    """Return text without the user, the password and the query of any URL in it."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", text)


def _quoted(text: str) -> str:
    """Return text as a quoted string of a git configuration file."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
