"""The config as a JSON Schema, with which an editor completes and checks a file."""

import json

from unified_trainer.config.schema import RunConfig


def json_schema() -> str:
    """Return the schema of names and types. Rules between fields are left to `load_config`."""
    schema = RunConfig.model_json_schema()
    schema["properties"]["model"]["anyOf"] = schema["properties"]["model"].pop("oneOf")  # `type` is optional.
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)  # An override or a pretrained model may give the value.
        for field in section.get("properties", {}).values():
            if "default" not in field:  # Null stands for the derived value.
                rule = {key: field.pop(key) for key in list(field) if key not in ("title", "description")}
                field["anyOf"] = [*rule.get("anyOf", [rule]), {"type": "null"}]
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"
