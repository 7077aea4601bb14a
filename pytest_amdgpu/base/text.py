"""Text that can be sent and saved."""


def encodable(text: str) -> str:
    """A file name that is not UTF-8 reaches Python as lone surrogates, which no encoder takes."""
    return text.encode(errors="replace").decode()
