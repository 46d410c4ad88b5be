import llama_cpp
import pytest


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    """create(modelfile) puts a model into a real Ollama, and returns a function that asks it."""
    with llama_cpp.ollama(tmp_path_factory.mktemp("ollama")) as create:
        yield create
