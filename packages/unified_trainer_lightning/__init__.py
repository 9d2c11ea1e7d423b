"""The Lightning backend of unified-trainer."""

__all__: list[str] = []
