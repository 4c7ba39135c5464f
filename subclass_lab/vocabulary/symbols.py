"""Python's operators, by the name of their method."""

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "matmul": "@"}
SYMBOLS |= {"pow": "**", "mod": "%", "floordiv": "//", "and": "&", "or": "|", "xor": "^"}
SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
NAME_OF_SYMBOL = {symbol: name for name, symbol in SYMBOLS.items()}
