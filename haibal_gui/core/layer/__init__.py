"""The layer-authoring API: ports, parameters, shape inference and weight layouts."""
