"""Holding a call's arguments to its tool's JSON Schema."""

import json
from functools import lru_cache
from typing import Any

from unspool.errors import InputError

_LONGEST_MESSAGE = 200


def validator(name: str, schema: Any) -> Any:
    try:
        return _validator(json.dumps({} if schema is None else schema))
    except Exception as error:  # a SchemaError, or whatever `json` makes of an object that is not JSON
        reason = getattr(error, "message", error)
        raise InputError(f"The parameters of the tool {name!r} are not a JSON Schema: {reason}") from None


@lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(text)
    kind: Any = validator_for(schema, Draft202012Validator)
    kind.check_schema(schema)
    # The default registry would download a remote `$ref`.
    return kind(schema, registry=Registry())


def violation(checker: Any, arguments: str) -> str:
    """The first way in which the arguments break the schema, or ""."""
    try:
        error = next(checker.iter_errors(json.loads(arguments)), None)
    except Exception as failure:  # a `$ref` that leads outside the schema, or a number past Python's limits
        return f"the arguments cannot be checked: {failure}"[:_LONGEST_MESSAGE]
    if error is None:
        return ""
    return f"the arguments break the schema's {error.validator!r}: {error.json_path}: {error.message}"[
        :_LONGEST_MESSAGE
    ]
