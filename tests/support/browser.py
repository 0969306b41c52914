"""Open pages in Debian's chromium, which can reach nothing but loopback."""

import os
import subprocess
import tempfile
from html.parser import HTMLParser

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1800,900",
    "--virtual-time-budget=20000",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
if os.geteuid() == 0:  # chromium refuses to run as root with its sandbox on
    FLAGS.append("--no-sandbox")


def opened(url):
    """Return the page once its scripts have run, and what they wrote to the console."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            "chromium",
            *FLAGS,
            f"--user-data-dir={profile}",
            "--enable-logging=stderr",
            "--dump-dom",
            url,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    # A chrome:// source is one of the browser's own pages.
    return Dom(done.stdout), [line for line in console if "source: chrome://" not in line]


class Dom(HTMLParser):
    """A parsed page: its tags, its visible texts, its tables' rows and its embedded JSON."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.texts = []
        self.rows = []
        self.data = []
        self._inside = None, {}
        self._in_a_cell = False
        self.feed(html)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self._inside = tag, dict(attributes)
        self.tags.append(self._inside)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_a_cell = True

    def handle_endtag(self, tag):
        self._inside = None, {}
        if tag in ("td", "th"):
            self._in_a_cell = False

    def handle_data(self, text):
        tag, attributes = self._inside
        if attributes.get("type") == "application/json":
            self.data.append(text)
        elif tag not in ("script", "style") and text.strip():
            self.texts.append(text.strip())
            if self._in_a_cell:
                row = self.rows[-1]
                row[-1] = f"{row[-1]} | {text.strip()}" if row[-1] else text.strip()
