"""What the server that forks the tests' ranks imports, so that no rank has to."""

import importlib
import pkgutil

import nibbletune
from nibbletune.cli import libraries

libraries.import_bitsandbytes()
for module in pkgutil.walk_packages(nibbletune.__path__, "nibbletune."):
    importlib.import_module(module.name)
for name in ("finetune", "processes", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
