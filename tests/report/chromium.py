"""Headless Chromium, driven by its DevTools protocol over a pipe, so the tests need no driver and open no port."""

import base64
import io
import json
import os
import select
import subprocess
from contextlib import contextmanager

import numpy as np
from PIL import Image

PATIENCE_SECONDS = 60
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
    "--window-size=1100,900",
    "--hide-scrollbars",
]


@contextmanager
def open_tab(program, profile):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium takes commands on descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program]
    command += [*FLAGS, *as_root, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._session, self._events = process, b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Page.enable")
        self.call("Network.enable")

    def visit(self, path, with_policy=True):
        """Load a file, and return every address that it asked for beyond itself and its inlined data."""
        self.call("Page.setBypassCSP", enabled=not with_policy)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._events.append(self._receive())
        requests = [event["params"] for event in self._events if event["method"] == "Network.requestWillBeSent"]
        page, *others = (each["request"]["url"] for each in requests)
        assert page == path.as_uri()
        return [url for url in others if not url.startswith("data:")]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        """`expression` of each `element` that matches."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(element => {expression})")

    def boxes(self, selector):
        return self.each(selector, "element.getBoundingClientRect().toJSON()")

    def pixels(self, box):
        clip = {name: box[name] for name in ("x", "y", "width", "height")} | {"scale": 1}
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(shot["data"]))).convert("RGB"))

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE_SECONDS)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(2**20)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
