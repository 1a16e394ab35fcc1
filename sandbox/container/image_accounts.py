"""Finds the user and the groups that an image's USER means, as Docker does."""

from typing import NamedTuple

from fumehood.tools.result import Json

# In a description of an image, this key has the `ImageAccount` of a USER that had to be looked up.
ACCOUNT_KEY = "fumehood.account"
_PASSWD_FIELDS = 7
_GROUP_FIELDS = 4


class ImageAccount(NamedTuple):
    """The ids with which a sandbox's commands run."""

    uid: int
    gid: int
    other_groups: tuple[int, ...] = ()

    def __str__(self) -> str:
        """Return the uid and the gid with a colon between them, as Docker takes them."""
        return f"{self.uid}:{self.gid}"


ROOT = ImageAccount(0, 0)
# This is the one unprivileged user that nearly every image has a passwd entry for.
NOBODY = ImageAccount(65534, 65534)


class PasswdRow(NamedTuple):
    """What /etc/passwd says of one user."""

    name: str
    uid: int
    gid: int
    home: str


def _is_id(text: str) -> bool:
    """Return whether a text is a uid or a gid, and not a name."""
    return text.isascii() and text.isdigit()


def image_user(image: Json) -> str:
    """Return an image's USER, such as "carla" or "1000:1000", or "" if it has none."""
    return str((image.get("Config") or {}).get("User") or "")


def find_user(passwd: str, user: str) -> PasswdRow | None:
    """Return the first row of an /etc/passwd's text that has `user` as its name or its uid."""
    for line in passwd.split("\n"):
        fields = line.split(":")
        if len(fields) == _PASSWD_FIELDS:
            name, _password, uid, gid, _comment, home, _shell = fields
            if user in (name, uid) and _is_id(uid) and _is_id(gid):
                return PasswdRow(name, int(uid), int(gid), home)
    return None


def needs_lookup(user_and_group: str) -> bool:
    """Return whether a USER can be understood only with the image's files of accounts."""
    user, _, group = user_and_group.partition(":")
    return user not in ("", "0", "root") and not (_is_id(user) and _is_id(group))


def resolve(user_and_group: str, passwd: str = "", groups: str = "") -> ImageAccount:
    """Return the account that a USER means, given the texts of /etc/passwd and /etc/group.

    Root, and a name that the image does not know, give the user "nobody". As in Docker, a user
    has further groups only if the USER names no group.
    """
    user, _, group = user_and_group.partition(":")
    row = find_user(passwd, user)
    if not row and _is_id(user):
        row = PasswdRow("", int(user), int(user), "")
    if not row or row.uid == 0:
        return NOBODY
    if _is_id(group):
        return ImageAccount(row.uid, int(group))
    member_of = []
    for line in groups.split("\n"):
        fields = line.split(":")
        if len(fields) == _GROUP_FIELDS and _is_id(fields[2]):
            name, _password, gid, members = fields
            if group and name == group:
                return ImageAccount(row.uid, int(gid))
            if not group and row.name and row.name in members.split(","):
                member_of.append(int(gid))
    return ImageAccount(row.uid, row.gid, tuple(member_of))


def of_sandbox(image: Json, has_root: bool) -> ImageAccount:
    """Return the account of a sandbox's commands. Only its policy can choose root."""
    if has_root:
        return ROOT
    return image.get(ACCOUNT_KEY) or resolve(image_user(image))
