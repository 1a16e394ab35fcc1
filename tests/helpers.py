import subprocess


def sh(box, command, code=None, timeout=None):
    """Run a command, check its error code, and return what the model would get."""
    result = box.call("bash", {"command": command}, timeout)
    assert (result.error and result.error.code) == code, result.content
    return result.content


def host(command, cwd):
    identity = "export GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@example.com"
    done = subprocess.run(["bash", "-ec", f"{identity}\n{command}"], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tree(folder):
    """All that a folder holds, outside .git."""
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in folder.rglob("*")
        if ".git" not in path.parts and (path.is_symlink() or path.is_file())
    }
