"""The schema that `monai.bundle verify_metadata` checks `metadata.json` against."""

from typing import Any

URL = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
FILE_NAME = "metadata_schema.json"


def offline_schema() -> dict[str, Any]:
    """The rules of the schema at `URL` for the keys that medtrain writes, to check a bundle with no network."""
    text, mapping = {"type": "string"}, {"type": "object"}
    tensor = _record(
        required={
            **dict.fromkeys(["type", "format", "dtype"], text),
            "num_channels": {"type": "integer"},
            "spatial_shape": {"type": "array", "items": {"type": ["integer", "string"]}},
            "value_range": {"type": "array", "items": {"type": "number"}},
        },
        optional={"is_patch_data": {"type": "boolean"}, "channel_def": mapping},
    )
    tensors = mapping | {"additionalProperties": tensor}
    versions = ["version", "monai_version", "pytorch_version", "numpy_version"]
    return _record(
        required={
            **dict.fromkeys(["schema", *versions, "task", "description", "authors", "copyright"], text),
            "required_packages_version": mapping,
            "network_data_format": _record(
                required={"inputs": tensors, "outputs": tensors}, optional={"post_processed_outputs": tensors}
            ),
        },
        optional={"changelog": mapping},
    )


def _record(required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": list(required)}
