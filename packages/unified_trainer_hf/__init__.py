"""What connects unified-trainer to the Hugging Face libraries. It needs no torch."""

__all__: list[str] = []
