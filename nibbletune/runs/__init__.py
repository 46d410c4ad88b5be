"""What a run stores: its folder, its record, its checkpoints, its model card, and their upload.

These are the names of the files in a run folder, a checkpoint and an export.
"""

RUN = "run.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
PROBE = "probe.safetensors"
EVENTS = "tensorboard"
EXPORT = "export.json"
CHECKSUMS = "checksums.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
FINISHED_ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKSUMS, PROBE)
