"""One module for each format. They read results only, and never import torch."""
