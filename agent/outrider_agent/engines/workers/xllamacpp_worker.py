"""llama.cpp's own server, through xllamacpp."""

import enum
import os
import signal
import threading
from typing import Any

import xllamacpp

from . import rpc_plug_in, settings


def listing() -> dict[str, Any]:
    devices = [
        {
            "name": device["name"],
            "description": device["description"],
            "total_mib": device["memory_total"] // settings.MIB,
            "free_mib": device["memory_free"] // settings.MIB,
            "pci": device.get("device_id"),
            "integrated": device["type"] == settings.INTEGRATED_GPU,
        }
        for device in xllamacpp.get_device_info()
        if device["type"] in (settings.GPU, settings.INTEGRATED_GPU)
    ]
    return {"version": xllamacpp.__version__, "devices": devices}


def serve(job: settings.Job) -> None:
    if "rpc" in job:
        rpc_plug_in.add_servers(*job["rpc"])
    params = xllamacpp.CommonParams()
    if hasattr(params, "video_ffmpeg_bin_dir"):
        # As llama-server does. The agent points it at nothing, unless the operator has set it.
        params.video_ffmpeg_bin_dir = os.environ.get("LLAMA_ARG_VIDEO_FFMPEG_DIR", "")
    settings.apply(job["settings"], [params], _convert)
    params.hostnames = [job["socket"]]
    params.tensor_split = (job["layer_split"] + [0] * 128)[: len(params.tensor_split)]
    if job["adapters"]:
        params.lora_adapters = [xllamacpp.CommonAdapterLoraInfo(p, 1.0) for p in job["adapters"]]
    if template := settings.chat_template(job):
        params.chat_template = template
    if job["cpu_tensors"]:
        overrides = [f"{job['cpu_tensors']}=CPU", params.tensor_buft_overrides]
        params.tensor_buft_overrides = ",".join(filter(None, overrides))
    try:
        _server = xllamacpp.Server(params)  # serves for as long as it is referred to
    except RuntimeError as error:
        raise SystemExit(f"failed to start the server: {error}") from None
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Event().wait()


def _convert(_name: str, old: Any, new: Any) -> Any:
    """Converts a setting. An enum is given by the end of its name: "q8_0" for GGML_TYPE_Q8_0."""
    if isinstance(old, list) and old and isinstance(old[0], enum.Enum) and isinstance(new, str):
        return [_convert(_name, old[0], new.replace("-", "_"))]
    if not (isinstance(old, enum.Enum) and isinstance(new, str)):
        return new
    for member in type(old):
        if member.name.endswith(f"_{new.upper()}"):
            return member
    raise ValueError(f"{type(old).__name__} has no such member")
