"""The mechanics behind finetune.py, export_hf_checkpoint.py and generate.py. Every module here is internal."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)  # An editable install keeps its copies of the scripts elsewhere.
__version__ = "0.1.0"
