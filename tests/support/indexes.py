"""Package indexes as folders, for a loopback `Site` to serve."""

import hashlib
import json
import os
import subprocess
import tarfile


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


def npm_routes(folder, url):
    """Return the routes of an npm registry at `url`, which has the .tgz files in a folder."""
    packages = {}
    routes = {}
    for path in sorted(folder.glob("*.tgz")):
        with tarfile.open(path) as archive:
            member = next(each for each in archive if each.name == "package/package.json")
            manifest = json.load(archive.extractfile(member))
        name, version = manifest["name"], manifest["version"]
        package = packages.setdefault(name, {"name": name, "versions": {}, "dist-tags": {}})
        package["versions"][version] = manifest | {"dist": {"tarball": f"{url}/{path.name}"}}
        if "-" not in version:
            package["dist-tags"]["latest"] = version
        routes[f"/{path.name}"] = lambda _, path=path: (200, {}, path.read_bytes())
    for name, package in packages.items():
        routes[f"/{name.replace('/', '%2f')}"] = (200, {}, json.dumps(package).encode())
    return routes
