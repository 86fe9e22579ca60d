"""How long jobs tell their caller what they are doing."""


class Progress:
    """Ignores every event. Subclass it to show them; `advance` may come from any thread."""

    def stage(self, title: str, total: int | None = None) -> None:
        """A stage of `total` steps begins, and the previous one is over."""

    def advance(self, steps: int = 1) -> None:
        """Steps of the current stage are done."""

    def notice(self, text: str) -> None:
        """Something the user should know before the job ends."""


SILENT = Progress()
