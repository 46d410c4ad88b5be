"""What training minimizes, a file for each --objective. `objective.py` says what such a file provides."""
