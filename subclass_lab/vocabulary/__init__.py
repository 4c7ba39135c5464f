"""What a check, an area, a cell, a cause, a workflow and an outcome are: plain data, no torch."""
