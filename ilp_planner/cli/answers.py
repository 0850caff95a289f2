"""What the commands print under --json. Each keeps its fields, and adds what is worked out."""

from dataclasses import fields, is_dataclass
from typing import Any

from ilp_planner.problem.rating import Rating


def fields_of(found: Any) -> dict[str, Any]:
    return {field.name: getattr(found, field.name) for field in fields(found)}


def as_data(value: Any) -> Any:
    """Keeps to the fields of dataclasses, since msgspec would also encode a rating's plan."""
    if is_dataclass(value):
        value = fields_of(value)
    if isinstance(value, dict):
        return {key: as_data(one) for key, one in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def hot_spots_of(rating: Rating) -> dict[str, Any]:
    return {"costliest_tables": rating.costliest_tables, "fullest_rank": rating.fullest_rank}
