"""Package indexes as folders, for a loopback `Site` to serve."""

import hashlib
import os
import subprocess


def apt_index(folder):
    """Of the .deb files in a folder."""
    entries = []
    for path in sorted(folder.glob("*.deb")):
        path = path.rename(path.with_name(path.name.replace("%", "_")))
        fields = subprocess.check_output(["dpkg-deb", "-f", path], text=True)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        entries.append(
            f"{fields}Filename: ./{path.name}\nSize: {path.stat().st_size}\nSHA256: {digest}\n"
        )
    (folder / "Packages").write_text("\n".join(entries))


def use_apt_index(url):
    """A command that makes apt use only that."""
    return (
        f"rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {url} ./' >/etc/apt/sources.list"
    )


def download_debs(engine, folder, packages):
    """Those that the sandbox image lacks for these packages, with an index."""
    folder.mkdir()
    fetch = f"apt-get update && apt-get install -dy --no-install-recommends {packages} && cp /var/cache/apt/archives/*.deb /out"
    engine.containers.run(
        os.environ["FUMEHOOD_IMAGE"],
        ["sh", "-c", fetch],
        user="0",
        network_mode="host",
        volumes=[f"{folder}:/out"],
        remove=True,
    )
    apt_index(folder)
