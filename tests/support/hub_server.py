"""A local server that answers huggingface_hub's file requests from memory."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from safetensors.numpy import save

REPOSITORY = "hf://owner/tiny-1.5"
# With no blocks, ConvNeXt is a patch convolution and a normalization.
_CONFIG = {"model_type": "convnext", "num_stages": 1, "depths": [0], "hidden_sizes": [2]}
_CONFIG |= {"num_channels": 1, "patch_size": 1}
_SHARDS = {
    "a.safetensors": {
        "embeddings.patch_embeddings.weight": np.float32([1, -1]).reshape(2, 1, 1, 1),
        "embeddings.patch_embeddings.bias": np.float32([0, 0]),
    },
    "b.safetensors": {
        "embeddings.layernorm.weight": np.float32([2, 3]),
        "embeddings.layernorm.bias": np.float32([10, 20]),
    },
}
INPUTS = {"pixel_values": np.full((1, 1, 1, 1), 5, "float32")}
EXPECTED_OUTPUT = [12, 17]  # [5, -5] is normalized to [1, -1], then scaled and shifted.


def _build_files():
    weight_map = {key: name for name, arrays in _SHARDS.items() for key in arrays}
    return {
        "config.json": json.dumps(_CONFIG).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode(),
        **{name: save(arrays) for name, arrays in _SHARDS.items()},
    }


class _HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, name = self.path.partition("/resolve/main/")
        is_known = repository == REPOSITORY.removeprefix("hf:/")
        content = self.server.files.get(name) if is_known else None
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return name, content

    def do_GET(self):
        name, content = self.do_HEAD()
        if content is not None:
            self.server.downloaded_names.append(name)
            with suppress(ConnectionError):
                self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_repository(monkeypatch, cache_directory):
    """Point huggingface_hub at a server that has `REPOSITORY`, and at an empty cache."""
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler)
    server.files, server.downloaded_names = _build_files(), []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
