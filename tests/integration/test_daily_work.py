"""Whole jobs under the default limits, with a scripted model."""

import base64
import html
import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.fake_api import DONE, bash, results, text, use
from tests.support.helpers import PNG, host, sh, wheel
from tests.support.websites import Site


def test_a_planted_bug_in_a_real_project_is_fixed_and_the_patch_passes_here(cli, model, tmp_path):
    download = ["download", "-q", "--no-deps", "--no-binary=toolz", "-d", tmp_path, "toolz==1.0.0"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(next(tmp_path.glob("toolz*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    source = tmp_path / "toolz-1.0.0/toolz/itertoolz.py"
    original, right, wrong = source.read_text(), "d[item] += 1", "d[item] += 2"
    source.write_text(original.replace(right, wrong))
    tests = "python3 -m pytest -q -p no:cacheprovider toolz/tests/test_itertoolz.py"
    fix = use("edit", file_path="toolz/itertoolz.py", old_string=wrong, new_string=right)
    api = model([[bash(tests)], [fix, bash(tests)], DONE])
    cli("run", "Fix the tests.", "--in", "toolz-1.0.0", "--check", tests)
    assert "1 failed" in results(api.requests[1])[0]["content"]
    assert not results(api.requests[2])[1].get("is_error")
    assert source.read_text() != original
    assert cli("apply", "last").stdout.startswith("changed  toolz/itertoolz.py\napplied")
    assert " passed" in host(tests.replace("python3", sys.executable), source.parents[1])


@pytest.mark.timeout(400)
def test_a_csv_becomes_a_chart_that_the_model_sees(cli, model, tmp_path):
    (tmp_path / "sales.csv").write_text("month,sold\nJan,3\nFeb,5\n")
    chart = (
        "import csv, matplotlib.pyplot as plt; rows = list(csv.reader(open('sales.csv')))[1:]\n"
        "plt.bar([r[0] for r in rows], [int(r[1]) for r in rows]); plt.savefig('chart.png')"
    )
    api = model([[bash(f'python3 -c "{chart}"'), use("read", file_path="chart.png")], DONE])
    cli("run", "Chart it.", "--in", "sales.csv", "--with", "matplotlib", "--out", "out")
    seen = base64.b64decode(results(api.requests[1])[1]["content"][1]["source"]["data"])
    assert seen == (tmp_path / "out/chart.png").read_bytes()
    assert seen.startswith(b"\x89PNG") and len(seen) > 3000
    assert (
        "fetching"
        not in cli("exec", "--with", "Matplotlib", "python3", "-c", "import numpy").stderr
    )


def test_with_picks_wheels_for_the_image_and_runs_no_packages_code_on_the_worker(fleet, tmp_path):
    proof, index = tmp_path / "ran", tmp_path / "index"
    host(
        f"mkdir index src; echo \"open('{proof}', 'w')\" >src/setup.py; tar czf index/source-1.0.tar.gz src",
        tmp_path,
    )
    wheel(index, "sly", "", f"Requires-Dist: source @ file://{index}/source-1.0.tar.gz\n")
    fleet.worker("--with", "*", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)})
    for package in ("source", "sly"):
        assert "No wheels" in sh(fleet.client.sandbox(packages=package), "true", "invalid_input")
    assert not proof.exists()
    version = sh(fleet.client.sandbox(), "python3 -V").split()[1]
    wheel(index, "needed", "")
    wheel(
        index,
        "picky",
        "import needed",
        f"Requires-Dist: needed; python_full_version == '{version}'\n",
    )
    (tmp_path / "Requirements.txt").write_text(
        "# ours\nPicky==1.0\nsource; sys_platform == 'win32'"
    )
    sh(fleet.client.sandbox(packages=tmp_path / "Requirements.txt"), "python3 -m picky")


PROBE = """<iframe src="report.html" onload="const page = this.contentDocument;
document.body.textContent = JSON.stringify({title: page.title, text: page.body.textContent,
  tags: [...new Set([...page.body.querySelectorAll('*')].map(e => e.localName))],
  images: [...page.images].map(image => image.naturalWidth)})"></iframe>"""


def test_the_report_shows_everything_as_text_and_loads_nothing(cli, model, tmp_path):
    (tmp_path / "p.png").write_bytes(PNG)
    with Site(folder=tmp_path) as site:
        attack = f"</pre></title><script>document.title=1</script><img src={site.url}/loaded>"
        calls = [
            bash(f"echo '{attack}'; touch '<u>x'; curl -s example.com"),
            use("read", file_path="p.png"),
            use("<u>", **{"<u>": attack}),
        ]
        model([[text(attack), *calls], DONE])
        cli("run", attack, "--in", "p.png", "--check", "true")
        cli("report", "last", "-o", "report.html")
        (tmp_path / "probe.html").write_text(PROBE)
        browser = [
            shutil.which("chromium") or "google-chrome",
            "--headless",
            "--no-sandbox",
            f"--user-data-dir={tmp_path}/profile",
        ]
        offline = [
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.2",
        ]
        dom = subprocess.run(
            [*browser, *offline, "--dump-dom", f"{site.url}/probe.html"],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    page = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert {request.path for request in site.seen} - {"/favicon.ico"} == {
        "/probe.html",
        "/report.html",
    }
    assert (page["title"][:12], page["images"], {"script", "u"} & set(page["tags"])) == (
        "fumehood run",
        [1],
        set(),
    )
    assert page["text"].count(attack) >= 4
    assert all(
        part in page["text"]
        for part in ("Turn 2", "added <u>x", "blocked example.com:80", "Output tokens", "$0.0")
    )
