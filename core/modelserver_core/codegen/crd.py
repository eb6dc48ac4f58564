"""Generates the CustomResourceDefinition from the pydantic models: `python -m modelserver_core.codegen.crd`."""

from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from modelserver_core.names import GROUP, KIND, PLURAL, VERSION
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.schema import Schema
from modelserver_core.spec.status import Status

_RECONCILED = '.status.conditions[?(@.type=="Reconciled")]'
# The columns of `kubectl get`. One with a priority shows only with `-o wide`.
_PRINTER_COLUMNS = (
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Ready", "type": "string", "jsonPath": ".status.readiness"},
    {"name": "Reason", "type": "string", "jsonPath": f"{_RECONCILED}.reason"},
    {"name": "Backend", "type": "string", "jsonPath": ".status.resolved.backend"},
    {"name": "Download", "type": "string", "jsonPath": ".status.download.summary"},
    {"name": "URL", "type": "string", "jsonPath": ".status.url"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Message", "type": "string", "jsonPath": f"{_RECONCILED}.message", "priority": 1},
)


class _SchemaWithCelRules(GenerateJsonSchema):
    """Adds each model's `rules` to its JSON Schema, as CEL validation rules."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := schema["cls"].rules:
            result["x-kubernetes-validations"] = [{"rule": rule.cel, "message": rule.message} for rule in rules]
        return result


def _to_structural(node: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Rewrite JSON Schema as a structural schema, the subset that Kubernetes takes: no references, unions or nulls."""
    node = dict(node)
    if "anyOf" in node:
        [non_null] = [option for option in node.pop("anyOf") if option != {"type": "null"}]
        node = non_null | node
    if "$ref" in node:
        definition_name = node.pop("$ref").rpartition("/")[2]
        node = definitions[definition_name] | node
    # Defaults stay in the code, where a later release can improve them for stored objects too.
    for key in ("title", "default", "$defs"):
        node.pop(key, None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "exclusiveMinimum" in node:
        # JSON Schema puts the bound here. OpenAPI 3.0 puts it in `minimum`, and makes this a flag.
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if "items" in node:
        node["items"] = _to_structural(node["items"], definitions)
    if "properties" in node:
        node["properties"] = {name: _to_structural(item, definitions) for name, item in node["properties"].items()}
    additional_properties = node.pop("additionalProperties", False)
    if additional_properties is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif additional_properties:
        node["additionalProperties"] = _to_structural(additional_properties, definitions)
    return node


def _openapi_schema(model: type[Schema], description: str) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_SchemaWithCelRules)
    return _to_structural(schema, schema["$defs"]) | {"description": description}


def build_crd() -> dict[str, Any]:
    """Return the CustomResourceDefinition as a Kubernetes object."""
    spec = _openapi_schema(Spec, "The model to serve, and how to serve it.")
    status = _openapi_schema(Status, "The state of the model, as the operator last observed it.")
    # The scale subresource reads this field from the stored object.
    spec["properties"]["replicas"]["default"] = 1
    # kstatus takes a resource with no status for one that is done.
    status["default"] = {"observedGeneration": -1, "phase": "Unseen"}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": list(_PRINTER_COLUMNS),
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {
            "openAPIV3Schema": {
                "description": "A language model that is served through the OpenAI and Anthropic APIs.",
                "type": "object",
                "required": ["spec"],
                "properties": {"spec": spec, "status": status},
            }
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{PLURAL}.{GROUP}",
            # Deleting a CRD deletes every resource of its kind, so `helm uninstall` must leave it.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower()},
            "versions": [version],
        },
    }


def crd_yaml() -> str:
    """Return the text of the generated CRD file."""
    return "# Generated by `make generate`.\n" + yaml.safe_dump(build_crd(), sort_keys=False, width=110)


if __name__ == "__main__":
    print(crd_yaml(), end="")
