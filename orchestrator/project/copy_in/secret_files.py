"""Which of the user's files stay out of a sandbox by default."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from fumehood.orchestrator.project.git.command import git, names

Secrets = bool | Sequence[str]  # to let in: all, none, or those at these paths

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
_NAME, _NAME_IN_FOLDER = (
    re.compile("|".join(fnmatch.translate(p) for p in _CREDENTIALS.split() if ("/" in p) == deep))
    for deep in (False, True)
)
_KEY_TEXT = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+([A-Za-z0-9+/]{16}|[\w-]+: )"
)
# Settings that projects also commit, so only a value tells. One that names a variable is no secret.
_SETTINGS = {
    *(".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "pip.conf", "pip.ini", ".condarc"),
    *("gradle.properties", "nuget.config", "settings.xml", "auth.json", ".gemrc"),
}
_TOKEN = re.compile(
    rb'(?i)(_auth|auth_?token|authident|password|token|secret)(" value)?'
    rb"""["']? *[=:> ] *["']?(?!\$|false)[\w+/-]{4}"""
    rb"|://[^/\s:@$]+:[^/\s@$]+@"
)
_SNIFFED = 64 * 1024

# Settings that a repository needs. Any other may hold a token or name a program.
_PLAIN_SETTING = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|worktree|autocrlf|eol|sparsecheckout)"
    r"|extensions\.\w+|user\.(name|email)|lfs\.repositoryformatversion|(remote|submodule)\..*\.(url|fetch|active|promisor)"
    r"|branch\..*\.(remote|merge)"
)
# In git's folder, these record commands as typed, URLs included, or are run by it.
_GIT_TRACES = ("logs", "hooks", "FETCH_HEAD", "worktrees", "credentials", "lfs", "git-crypt")


def by_name(path: str, is_folder: bool) -> str | None:
    """Why a path is taken for a secret, by its last two parts."""
    parts = path.lower().rsplit("/", 2)
    name = parts[-1]
    if _NAME.match(name) or _NAME_IN_FOLDER.match("/".join(parts[-2:])):
        return None if _TEMPLATE.fullmatch(name) else "credentials"
    if not is_folder and _ENV.fullmatch(name) and not _TEMPLATE.fullmatch(name):
        return "environment file"
    return "private key" if _KEY_NAME.fullmatch(name) else None


def by_content(path: Path) -> str | None:
    with open(path, "rb") as file:
        return by_start(str(path), file.read(_SNIFFED))


def by_start(path: str, data: bytes) -> str | None:
    """`by_content`, for a file whose first bytes are at hand."""
    start = data[:_SNIFFED]
    name = path.rpartition("/")[2].lower()
    is_settings = name in _SETTINGS or path.lower().endswith(".bundle/config")
    if is_settings and _TOKEN.search(start):
        return "credentials"
    return "private key" if b"-----BEGIN" in start and _KEY_TEXT.search(start) else None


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
