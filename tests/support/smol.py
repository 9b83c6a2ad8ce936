"""SmolLM2-135M-Instruct, the real model that tests run. Fetched and converted once."""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from outrider_agent.models import convert
from tests.support.programs import TOOLS

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For a benchmark whose model must follow an instruction.
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
CACHE = TOOLS / "models"


def smol_safetensors() -> Path:
    """A directory with the repository's files that a conversion needs."""
    return fetched(REPOSITORY, FILES)


def fetched(repository, files):
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    directory = CACHE / Path(repository).name
    for name in files:
        url = f"{hub}/{repository}/resolve/main/{name}"
        make_once(directory / name, lambda path, url=url: _download(url, path))
    return directory


def smol_gguf(repository=REPOSITORY) -> Path:
    """The model in Q8_0, as today's converter writes it."""
    key = hashlib.sha256(importlib.metadata.version("gguf").encode())
    for source in sorted(Path(convert.__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    path = CACHE / key.hexdigest()[:12] / f"{Path(repository).name}-Q8_0.gguf"
    return make_once(path, lambda draft: _convert(fetched(repository, FILES), draft))


def make_once(path, make):
    """Of concurrent runs one does the work and the others wait. None ever sees half a file."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with (CACHE / f".{path.parent.name}-{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch) / path.name
                make(draft)
                draft.replace(path)
    return path


def _download(url, path):
    with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
        if response.length:  # urllib takes a dropped connection for the end of the file
            raise OSError(f"{url} ended {response.length} bytes early")


def _convert(directory, path):
    command = [sys.executable, "-m", convert.__name__, directory, path, "Q8_0"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=170)
