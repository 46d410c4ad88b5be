"""From conversations to tokens. `format.py` is the way in, and says what the other modules do."""
