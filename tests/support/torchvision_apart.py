"""Gives the tests the torchvision that most families' processors need. It must be imported before transformers.

PyPI's is built for CUDA, and beside a CPU build of torch its import fails, and with it transformers'. So `make setup`
keeps it apart, where the scripts do not find it. Processors use only its Python.
"""

import sys
from pathlib import Path
from types import ModuleType

sys.path.append(str(Path(sys.prefix, "torchvision")))
# This is the part that fails: it declares the outputs of the compiled operators.
sys.modules.setdefault("torchvision._meta_registrations", ModuleType("torchvision._meta_registrations"))
