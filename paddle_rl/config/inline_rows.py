"""Numbers in a config's own data rows keep their spelling, as those in data files do: a label of 1.50 is not 1.5."""

from typing import Any


class Spelled:
    """A number in every way, whose text is what the user wrote."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpelledInt(Spelled, int):
    pass


class SpelledFloat(Spelled, float):
    pass


def spelled(number: int | float, text: str) -> int | float:
    # PyYAML writes 1e-05 as 1.0e-05, so that is how it stands in the saved config of a run that knew it as 1e-05.
    if text in (repr(number), repr(number).replace("e", ".0e")):
        return number
    kept = SpelledInt(number) if isinstance(number, int) else SpelledFloat(number)
    kept.text = text
    return kept


def plain_number(value: Any) -> Any:
    if isinstance(value, SpelledInt):
        return int(value)
    return float(value) if isinstance(value, SpelledFloat) else value


def spelled_only_in_rows(value: Any, path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: spelled_only_in_rows(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return value if _holds_rows(value, path) else [spelled_only_in_rows(item, path) for item in value]
    return plain_number(value)


def is_source_path(path: tuple[str, ...]) -> bool:
    """Whether these keys, without positions in lists, lead into a data source."""
    inside_stage = path[1:] if path[:1] == ("stages",) else path
    return inside_stage[:2] in (("data", "train"), ("data", "eval"))


def _holds_rows(items: list[Any], path: tuple[str, ...]) -> bool:
    if not is_source_path(path) or not items or not isinstance(items[0], dict):
        return False
    return path[-1] == "rows" or not items[0].keys() & {"path", "rows"}
