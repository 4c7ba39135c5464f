"""From targets to results: planning, workers and blame."""
