"""Tools with schemas like those of MCP servers, pydantic and zod, and arguments that hypothesis-jsonschema draws."""

import datetime
import random
import re
import uuid
from functools import cache
from typing import Annotated, Any, Literal

import jsonschema
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis_jsonschema import from_schema
from pydantic import BaseModel, ConfigDict, Field

TEXT, INTEGER, NUMBER, BOOLEAN = ({"type": name} for name in ("string", "integer", "number", "boolean"))


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


def list_of(items, **limits):
    return {"type": "array", "items": items, **limits}


class Adam(BaseModel):
    kind: Literal["adam"]
    betas: tuple[float, Annotated[float, Field(ge=0.9, lt=1)]]


class Sgd(BaseModel):
    model_config = ConfigDict(extra="allow")
    kind: Literal["sgd"]
    momentum: float = Field(0, ge=-0.5, le=250)


class Train(BaseModel):
    run: uuid.UUID
    rate: float = Field(gt=0)
    optimizer: Annotated[Adam | Sgd, Field(discriminator="kind")]
    steps: int | None = Field(None, ge=1)
    start: datetime.datetime | None = None
    tags: dict[str, int] = {}
    extra: Any = None


SCHEMAS = {
    "list_tickets": record(
        "owner project",
        after=TEXT,
        direction={"enum": ["ASC", "DESC"], "type": "string"},
        labels=list_of(TEXT),
        owner=TEXT,
        page=NUMBER | {"minimum": 1, "maximum": 100},
        project=TEXT | {"minLength": 1},
        since=TEXT | {"format": "date"},
        draft=BOOLEAN,
    ),
    "install": record("package", package=TEXT, settings={"type": "object", "properties": {}}),
    "update_row": record(
        cells={"type": "object", "additionalProperties": {"type": ["string", "number", "null"]}},
        labels={"type": "object", "patternProperties": {"^x-[a-z]+$": INTEGER}},
        unit={"enum": ["°C", "m/s", "it's", 2.5, 1e-07, 3, None]},
    )
    | {"additionalProperties": BOOLEAN},
    "train": Train.model_json_schema(),
    # As zod writes them.
    "commit": record(
        "message",
        message=TEXT | {"maxLength": 500},
        title=TEXT | {"minLength": 2, "maxLength": 12},
        author=TEXT | {"pattern": r"^[^\d]+$"},
        mail=TEXT | {"format": "email"},
        count=INTEGER | {"minimum": -9007199254740991, "maximum": 9007199254740991},
    )
    | {"additionalProperties": False, "$schema": "http://json-schema.org/draft-07/schema#"},
    "search": record(
        "slug",
        slug=TEXT | {"pattern": r"^[\w-]{1,40}$"},
        code=TEXT | {"pattern": r"^[A-Z]{2}-\d{1,3}$"},
        glob=TEXT | {"pattern": r"\S\.(py|md)", "minLength": 4},
        path=TEXT | {"pattern": "^[^:]{1,200}$"},
        size={"minimum": 3},
    ),
    "edit": record(
        "edits",
        edits=list_of(record("old new", old=TEXT, new=TEXT, all=BOOLEAN), minItems=1, maxItems=3),
        where={"anyOf": [record("line", line=INTEGER), record("after", after=TEXT)]},
    ),
    "ship": record("by", by={"enum": ["sea", "air"]})
    | {"if": record(by={"const": "sea"}), "then": record("port", port=TEXT)},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


def _closed(schema):
    """The schema without what a grammar rules out on purpose: other keys, in an object that declares some."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "then" in schema:
        return record(**schema["properties"], **schema["then"]["properties"]) | {"additionalProperties": False}
    closed = {key: _closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | closed if schema.get("properties") else closed


def _ecmascript_end(validator, pattern, instance, schema):
    """In Python alone, `$` also matches before a last line break."""
    if isinstance(instance, str) and not re.search(re.sub(r"\$$", r"\\Z", pattern), instance):
        yield jsonschema.ValidationError(pattern)


_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _ecmascript_end})


@cache
def arguments(name, count):
    """Valid arguments for a tool, the same in every run."""
    found = []

    @seed(27)
    @settings(
        max_examples=count, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(from_schema(_closed(SCHEMAS[name])))
    def draw(value):
        found.append(value)

    draw()
    plain = {key: value for key, value in SCHEMAS[name].items() if key != "$schema"}
    validator = _Validator(plain, format_checker=jsonschema.FormatChecker(["date", "email", "uuid"]))
    return [value for value in found if validator.is_valid(value)]


def calls(count):
    """Up to `count` calls of each tool, with their keys shuffled."""
    rng = random.Random(27)

    def shuffled(value):
        if isinstance(value, dict):
            return {key: shuffled(value[key]) for key in rng.sample(sorted(value), len(value))}
        return [shuffled(item) for item in value] if isinstance(value, list) else value

    return [(name, shuffled(value)) for name in SCHEMAS for value in arguments(name, count)]
