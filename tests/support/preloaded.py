"""What the server that forks the tests' ranks imports, so that no rank has to."""

import gc
import importlib
import pkgutil

import torchvision_apart  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import nibbletune
from nibbletune.cli import libraries

libraries.import_bitsandbytes()
for module in pkgutil.walk_packages(nibbletune.__path__, "nibbletune."):
    importlib.import_module(module.name)
for name in ("finetune", "processes", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # The first call builds every family's.
gc.freeze()  # Or each rank's first collection would copy every page that it shares with the server.
