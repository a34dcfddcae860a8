def flush(deadline: float) -> None:
    return None
