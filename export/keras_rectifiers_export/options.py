"""The choices that the functions and the command line share."""

OPSETS = range(17, 29)
DEFAULT_OPSET = 20
TARGETS = ("cpu", "portable")
DTYPES = ("float32", "float16")
