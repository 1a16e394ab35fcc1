import datetime
import json
import re
import subprocess
import sys

from tests.support.fake_api import DONE, results, text, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import ROOT


def test_the_research_agent_searches_reads_and_cites(local, model, tmp_path):
    def script(request):
        if turn_of(request) == 0:
            searches = [use("web_search", query=angle) for angle in ("opened", "cost", "dispute")]
            return [use("think", thought="The date, the cost, and any dispute."), *searches]
        found = "\n".join(result["content"] for result in results(request))
        urls = re.findall(r"http://\S+", found)
        if turn_of(request) == 1:
            return [use("web_fetch", url=url) for url in urls]
        if turn_of(request) == 2:
            report = f"# Answer\n{found}\n## Sources\n" + "\n".join(urls)
            return [use("write", file_path="report.md", content=report)]
        return [text("It opened in 1998.")]

    api = model(script)
    done = subprocess.run(
        [sys.executable, ROOT / "examples/research.py", tmp_path / "out"], capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"It opened in 1998.\n"), done.stderr
    body, sources = (tmp_path / "out/report.md").read_text().split("## Sources")
    assert all(fact in body for fact in ("3 May 1998", "2.4 million", "3 million"))
    assert len(sources.split()) == 3
    assert "bash" not in [tool["name"] for tool in api.requests[0]["tools"]]


def test_weather_then_calendar(client, model, cli):
    def script(request):
        if turn_of(request) == 0:
            return [use("get_forecast", city="Lisbon")]
        if turn_of(request) == 1:
            days = json.loads(results(request)[0]["content"])["data"]
            return [
                use(
                    "add_event",
                    title="Picnic",
                    date=min(days, key=lambda day: day["rain_percent"])["date"],
                )
            ]
        return DONE

    model(script)
    run = client.start("Plan a picnic.", tools=ROOT / "examples/weather_calendar.py")
    until(lambda: run.info()["status"] == "waiting")
    assert "Picnic" in cli("approve", run.id).stdout
    assert run.wait().status == "done"
    today = datetime.datetime.now(datetime.UTC).date()
    assert json.loads(run.sandbox.read_bytes("calendar.jsonl"))["date"] == str(
        today + datetime.timedelta(2)
    )


def test_product_search(cli):
    tools = ("--tools", ROOT / "examples/product_search.py")
    schema = json.loads(cli("tools", "--json", *tools).stdout)[-1]["input_schema"]
    assert schema["required"] == ["category"]
    assert schema["properties"]["category"]["enum"] == ["audio", "kitchen", "outdoor"]
    assert schema["properties"]["limit"] == {
        "type": "integer",
        "minimum": 1,
        "maximum": 20,
        "default": 5,
    }

    def search(code=0, **arguments):
        return json.loads(
            cli(
                "call", "search_products", *tools, "--input", json.dumps(arguments), code=code
            ).stdout
        )

    found = search(category="audio", max_price=100)["data"]
    assert [product["name"] for product in found] == ["Shelf speaker", "Travel earbuds"]
    assert "outdoor" in search(2, category="toys")["error"]["message"]
    assert "maximum of 20" in search(2, category="audio", limit=21)["error"]["message"]
