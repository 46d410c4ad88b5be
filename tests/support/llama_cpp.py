"""Real llama.cpp and Ollama, as servers on loopback."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import processes
import pytest
import torch


def require(program):
    if not shutil.which(program):
        assert not os.environ.get("REQUIRE_LLAMA_CPP"), f"{program} is missing"
        pytest.skip(f"needs {program}, on PATH or in .llama/bin or .ollama/bin")


@contextlib.contextmanager
def running(command, port, log, first_request, environment=None):
    """Yields post(route, **body), once the server answers the first request."""
    require(command[0])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        try:
            with direct.open(
                urllib.request.Request(f"http://127.0.0.1:{port}/{route}", content, headers), timeout=120
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def ready():
        assert server.poll() is None, Path(log).read_text()[-3000:]
        with contextlib.suppress(OSError):
            return post(first_request)

    with (
        open(log, "w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment, process_group=0) as server,
    ):
        try:
            processes.wait_until(ready)
            yield post
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def serve(path, *flags):
    port = processes.free_port()
    exact = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
    usual = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 2048 --parallel 1 --jinja {exact}"
    return running(["llama-server", "--model", path, *usual.split(), *flags], port, "llama.log", "health")


@contextlib.contextmanager
def ollama(home):
    """Yields create(modelfile), which returns chat(**body)."""
    port = processes.free_port()
    environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_MODELS": f"{home}/models", "no_proxy": "127.0.0.1", "OLLAMA_CONTEXT_LENGTH": "4096"}
    names = (f"model{number}" for number in itertools.count())

    def create(modelfile):
        command = ["ollama", "create", name := next(names), "--file", modelfile]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]
        options = {"num_predict": 150, "num_thread": 1}  # How to choose tokens is left to the Modelfile.
        return functools.partial(post, "api/chat", model=name, stream=False, options=options)

    with running(["ollama", "serve"], port, f"{home}/ollama.log", "api/version", environment) as post:
        yield create


def assert_same_probabilities(post, model, ids, tolerance):
    # They are those before the grammar, which only keeps the answer from being half a character.
    answer = post(
        "completion", prompt=ids, n_predict=1, n_probs=5, temperature=0, grammar='root ::= "a"', cache_prompt=False
    )
    top = answer["completion_probabilities"][0]["top_logprobs"]
    expected = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0)
    assert [entry["logprob"] for entry in top] == pytest.approx(
        [expected[entry["id"]].item() for entry in top], abs=tolerance
    )
