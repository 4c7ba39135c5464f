"""Old releases cannot be imported beside a recent transformers."""

import sys

sys.modules["transformers"] = None
