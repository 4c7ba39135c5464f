"""The parts of the pytest plugin that load only once a test uses the lab."""
