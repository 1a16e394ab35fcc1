"""The research agent, on a small made-up web that this program serves on loopback.

python examples/research.py OUT    # writes OUT/report.md

For the real web: fumehood run --agent research --out OUT "your question"
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from fumehood.orchestrator import Client

QUESTION = "When did the Exampleton footbridge open, and what did it cost?"
PAGES = {
    "/council": ("Council minutes", "The Exampleton footbridge opened on 3 May 1998."),
    "/audit": ("Audit report", "The final cost of the footbridge was 2.4 million."),
    "/gazette": ("The Gazette", "Critics dispute the footbridge figure, and say 3 million."),
}


class Web(BaseHTTPRequestHandler):
    """Pages, and a search over them that answers as SearXNG does."""

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/search":
            words = parse_qs(url.query)["q"][0].lower().split()
            results = [
                {"title": title, "url": f"http://{self.headers['Host']}{path}", "content": text}
                for path, (title, text) in PAGES.items()
                if any(word in text.lower() for word in words)
            ]
            self.answer("application/json", json.dumps({"results": results}))
        elif url.path in PAGES:
            self.answer("text/html", "<title>{}</title><p>{}</p>".format(*PAGES[url.path]))
        else:
            self.send_error(404)

    def answer(self, media_type: str, body: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()
        self.wfile.write(body.encode())


def main(out: str) -> int:
    with ThreadingHTTPServer(("127.0.0.1", 0), Web) as web, Client() as client:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{web.server_port}"  # a private address must be written out
        run = client.start(QUESTION, agent="research", search=f"http://{address}", allow=address)
        outcome = run.wait()
        print(outcome.text or outcome.reason)
        if outcome.status == "done":
            run.sandbox.export(f"{out}/", "report.md")
        return outcome.exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else "."))
