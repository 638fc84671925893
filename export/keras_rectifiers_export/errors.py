"""The exceptions, and the shortening of other libraries' messages."""

import re

from .report import Report


class ExportError(Exception):
    """The model can't be exported, or its file failed the check. `report` holds a failed check."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(ExportError, ValueError):
    """An argument, sample or path can't be used."""


def gist(error: BaseException) -> str:
    """Another library's message on one line, without colour codes or Keras's argument dump."""
    text = re.sub(r"\x1b\[\d+m|\{\{function_node .*?\}\}", "", str(error))
    text = " ".join(re.split(r"Arguments received by|Full object config", text)[0].split())
    return (text if len(text) <= 400 else text[:400] + "...") or type(error).__name__
