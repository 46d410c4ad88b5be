"""The command line: parsing, other tools' spellings, early checks and exit statuses. It starts without torch."""
