"""A real browser for the console, which fails a test if a page breaks a rule."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.helpers import ROOT

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 780}


@contextlib.contextmanager
def chromium():
    """It can resolve no name but those of loopback."""
    only_loopback = (
        "MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    )
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            args=[f"--host-resolver-rules={only_loopback}", "--no-proxy-server"],
        )
        with contextlib.closing(browser):
            yield browser


class Console:
    """One person's browser, signed in to one server."""

    def __init__(self, browser, url, token, **options):
        self.url = url
        self.context = browser.new_context(**{"viewport": DESKTOP, **options})
        self.context.set_default_timeout(40_000)
        self.page = self.context.new_page()
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        self.page.on("console", self._note_broken_policy)
        self.page.on("request", self._note_outside_request)
        self.page.goto(url)
        if token:
            self.field("Token").fill(token)
            self.press("Sign in")
            self.shows("Sign out")

    def _note_broken_policy(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _note_outside_request(self, request):
        if not request.url.startswith((self.url, "data:", "blob:")):
            self.faults.append(request.url)

    def close(self):
        self.check_nothing_was_injected()
        self.context.close()
        assert self.faults == []

    def go(self, path):
        self.check_nothing_was_injected()
        self.page.goto("about:blank")
        self.page.goto(f"{self.url}/#{path}")
        expect(self.page.get_by_text("Loading…")).to_have_count(0)

    def field(self, label):
        return self.page.get_by_label(label).filter(visible=True).first

    def press(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).first.click()

    def shows(self, text, within=None):
        expect((within or self.page).get_by_text(text).filter(visible=True).first).to_be_visible()

    def turn(self, number):
        return self.page.locator(f"#turn-{number}")

    def check_nothing_was_injected(self):
        assert (
            self.page.locator("[onerror], [data-evil], main script, a[href^=javascript]").count()
            == 0
        )

    def accessibility_faults(self):
        self.page.evaluate((ROOT / ".dev/axe/node_modules/axe-core/axe.min.js").read_text())
        found = self.page.evaluate("axe.run()")["violations"]
        return [(fault["id"], fault["nodes"][0]["html"][:200]) for fault in found]

    def is_wider_than_its_window(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
