"""How a script starts and ends: early checks, quiet libraries and exit statuses. No torch until the flags pass."""
