"""Real vLLM servers, started by `llm-rl sampler` on loopback."""

import os
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from llm_rl.config.recipe_files import write_recipe
from tests.launching import free_port, running, wait_until


class Server:
    """Starts at once, in the background. `ready` waits until it answers."""

    def __init__(self, recipe, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._recipe = Path(self._folder.name, "recipe.yaml")
        self.log = Path(self._folder.name, "log")
        write_recipe(recipe, self._recipe)
        self._environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        self._running = ExitStack()
        # vLLM reads its limit on stop strings when it is imported, which a fork has already done.
        self._fresh = len(recipe.sampling.stop) > 4
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "llm_rl", "sampler", str(self._recipe), "--port", str(self.port)]
        self.process = self._running.enter_context(running(command, self.log, self._fresh, env=self._environment))

    def ready(self):
        try:
            wait_until(lambda: self.status("/health", "GET"), seconds=600, process=self.process)
        except AssertionError:
            raise AssertionError(self.log.read_text()[-6000:]) from None
        return self

    def status(self, route, method="POST", **headers):
        """Returns the HTTP status of a request, or None if the server does not answer."""
        request = urllib.request.Request(self.url + route, headers=headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=2) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def kill(self):
        self._running.close()

    def close(self):
        self.kill()
        self._folder.cleanup()
