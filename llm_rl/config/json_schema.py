"""The JSON schema of a recipe file, with which editors complete keys, explain them and mark mistakes."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from llm_rl.config.schema import Recipe


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title would only repeat the key

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Makes `type` required for a reward or a loss, although each class has a default for it."""
        return {"type": "object", "required": ["type"], "oneOf": super().tagged_union_schema(schema)["oneOf"]}


def recipe_json_schema() -> dict[str, Any]:
    """Returns the schema. It checks keys, types and ranges, but not the rules that involve several settings."""
    schema = Recipe.model_json_schema(schema_generator=_ForEditors)
    for section in (schema, *schema["$defs"].values()):
        for setting in section["properties"].values():
            if "$ref" in setting:  # an editor would fill in a whole section's defaults
                setting.pop("default", None)
            if "description" in setting:
                setting["description"] = " ".join(setting["description"].split())
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema  # the draft that editors support best
