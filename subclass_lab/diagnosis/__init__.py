"""From a failing cell to its finding. Start at ``rules``; only ``tracing`` runs in the worker."""
