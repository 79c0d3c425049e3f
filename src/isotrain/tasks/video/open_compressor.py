"""Chooses the compressor that a config names."""

from isotrain.config.sections import TaskConfig
from isotrain.hub.location import Hub
from isotrain.models.opensora_autoencoder import MODEL_TYPE
from isotrain.tasks.video.compressors import Autoencoder, Compressor, find_config
from isotrain.tasks.video.config import CompressorSettings
from isotrain.tasks.video.opensora_compressor import OpenSoraCompressor


def open_compressor(settings: CompressorSettings, config: TaskConfig, hub: Hub) -> Compressor:
    if settings.type == "raw":
        return Compressor()
    location = hub.locate(str(settings.name), "model.compressor.name")
    subfolder, config_file, stored = find_config(location)
    if settings.type == "vae" and not subfolder and stored.get("model_type") == MODEL_TYPE:
        return OpenSoraCompressor(location, config_file, config)
    return Autoencoder(settings, config, hub)
