"""The real Ollama, on loopback and with a home of its own."""

import contextlib
import json
import os
import re
import subprocess
import urllib.error
import urllib.request

from tests.support.cluster import Daemon
from tests.support.programs import program


class Ollama:
    def __init__(self, home, store, host="127.0.0.1:0", **variables):
        """`host` is for a command that talks to another server."""
        self.home = home
        self._program = program("ollama")
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_MODELS": str(store),
            "OLLAMA_HOST": host,
            "OLLAMA_NO_CLOUD": "1",
            **variables,
        }

    @property
    def url(self):
        return f"http://{self._environment['OLLAMA_HOST']}"

    @contextlib.contextmanager
    def running(self):
        server = Daemon("ollama", self.home, [self._program, "serve"], self._environment)
        try:
            found = server.until(lambda: re.search(r"Listening on ([\d.:]+) ", server.stderr))
            self._environment["OLLAMA_HOST"] = found[1]
            yield self
        finally:
            server.stop()

    def create(self, name, *lines):
        modelfile = self.home / "Modelfile"
        modelfile.write_text("\n".join(lines))
        self.run("create", name, "--file", modelfile)

    def run(self, *arguments):
        done = subprocess.run(
            [self._program, *arguments],
            env=self._environment,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done

    def post(self, path, body):
        """The status and the JSON."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(self.url + path, json.dumps(body).encode(), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)
