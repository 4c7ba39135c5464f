"""The real safetensors, transformers, accelerate and peft, on tiny models.

Each workflow runs on plain tensors first, so that a change in a library is not blamed on the class.
"""

from subclass_lab.checks.libraries import saving, offloading, lora  # noqa: F401, I001
