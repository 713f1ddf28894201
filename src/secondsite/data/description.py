"""`site.toml`: where a site's data is, and how to read it."""

import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from secondsite.data.delimited import decode
from secondsite.data.files import read_bytes
from secondsite.errors import InputError, suggestion

DESCRIPTION_FILE = "site.toml"


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    data: str  # a path from the folder of the description
    name: str | None = None
    positive: str | None = None
    treatments: tuple[str, ...] = ()
    simulated: bool = False


def read_description(path: Path) -> Description:
    try:
        return Description.model_validate(tomllib.loads(decode(str(path), read_bytes(path))))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "extra_forbidden":
            hint = suggestion(key, Description.model_fields)
            raise InputError(f"{path}: {key!r} is not a setting of a site. {hint}") from None
        cause = fault["msg"].replace("tuple", "list").lower()
        raise InputError(f"{path}: {key}: {cause}. See docs/files.md.") from None
