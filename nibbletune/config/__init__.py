"""The options, and how flags, YAML files and other tools' spellings become them. No torch."""
