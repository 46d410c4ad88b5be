"""Pictures as files, as marks in a text, and as token ids. `vision/` shows them to a model."""
