"""Other tools' flags and files. Each key is translated, accepted with a notice, or refused."""
