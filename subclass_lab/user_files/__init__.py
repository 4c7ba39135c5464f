"""The user's files: the configuration, TOML, and writes that lose nothing. No torch."""
