def printable(text: object) -> str:
    """Another party's text, which must neither start a line nor steer the terminal."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in whole)
