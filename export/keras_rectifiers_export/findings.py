"""What the check raises when a file isn't good enough."""


class Finding(Exception):
    """Why a file fails.

    `advice` is the way out. With None, the export adds the usual one for its options.
    """

    def __init__(self, message: str, advice: str | None = None) -> None:
        super().__init__(message)
        self.advice = advice

    def with_advice(self, usual: str) -> str:
        return f"{self} {usual if self.advice is None else self.advice}".strip()
