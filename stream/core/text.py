"""Making text that visitors chose safe to display."""


def truncate_text(text: str, max_length: int) -> str:
    """Escape unprintable characters, then replace the middle with an ellipsis if `max_length` is exceeded.

    `max_length` must be at least 4.
    """
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    if len(text) <= max_length:
        return text
    tail_length = max_length // 4
    return f"{text[: max_length - tail_length - 1]}\u2026{text[len(text) - tail_length :]}"
