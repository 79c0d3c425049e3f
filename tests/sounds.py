"""Real audio files, and tiny random audio encoders of the real classes."""

import random
import wave

import numpy as np
import torch
import transformers

import isotrain
from tests.tiny import make_tokenizer, sentence, write_jsonl

# Whisper's window is 2 s here, so that a clip can outlast it cheaply.
_WHISPER = {"d_model": 12, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 100, "vocab_size": 9}
_WHISPER |= {
    f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("attention_heads", 3), ("ffn_dim", 7)]
}
_WHISPER |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
_WAVEFORM = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 7}
_WAVEFORM |= {"conv_dim": [5] * 3, "conv_kernel": [40, 4, 4], "conv_stride": [20, 4, 4]}
_WAVEFORM |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
_QUIET = {f"{name}_dropout": 0.0 for name in ("hidden", "attention", "activation", "feat_proj")}
_QUIET |= {"layerdrop": 0.0, "apply_spec_augment": False}
ENCODERS = {
    "whisper": _WHISPER,
    "wavlm": _WAVEFORM | _QUIET | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "hubert": _WAVEFORM | _QUIET,
    "wav2vec2": _WAVEFORM | _QUIET,
}
NOISY = dict.fromkeys(_QUIET, 0.3) | {"apply_spec_augment": True, "mask_time_prob": 0.3, "mask_feature_prob": 0.2}
NOISY["mask_feature_length"] = 2


def save_encoder(family, folder, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **ENCODERS[family] | changes)
    network = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    if family == "whisper":
        transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins).save_pretrained(folder)
    else:
        transformers.Wav2Vec2FeatureExtractor(do_normalize=family != "hubert").save_pretrained(folder)
    return str(folder)


def sound(seconds, rate=16000, seed=0):
    """A few tones below 3 kHz that swell and fade."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    tones = zip(rng.uniform(100, 3000, 5), rng.uniform(1, 4, 5), strict=True)
    return sum(0.15 * np.sin(2 * np.pi * pitch * times) * np.sin(2 * np.pi * swell * times) for pitch, swell in tones)


def write_wav(path, channels, rate=16000):
    channels = np.atleast_2d(channels)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((channels.T * 32767).round().astype("<i2").tobytes())
    return path


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def write_recordings(folder):
    """Seven clips: one shorter than a position, one longer than the tiny Whisper's window, one with its own prompt."""
    folder.mkdir(parents=True)
    rng, rows = random.Random(0), []
    for number, seconds in enumerate([0.43, 0.04, 2.35, 0.2, 1.01, 0.66, 0.3]):
        write_wav(folder / f"{number}.wav", sound(seconds, seed=number))
        rows.append({"key": f"clip{number}", "source": f"{number}.wav", "target": sentence(rng, 1 + int(3 * seconds))})
    rows[3]["prompt"] = "the dog"
    return write_jsonl(folder / "metadata.jsonl", rows)


def configure_speech(folder, manifest, model, encoder, *overrides):
    tree = {"task": "speech", "output": str(folder / "run"), "model": {"name": model, "encoder": encoder}}
    tree["data"] = {"train": manifest, "instruction": "the cat", "shuffle": False}
    return isotrain.load_config(tree | {"train": {"precision": "fp32", "batch_size": 5}}, overrides)


def save_whisper(folder, **changes):
    """With two languages, and a decoder of 24 positions."""
    names = ["<|start|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|translate|>", "<|notimestamps|>"]
    tokenizer = make_tokenizer(added=names)
    start, english, german, transcribe, translate, no_times = tokenizer.convert_tokens_to_ids(names)
    sizes = {"vocab_size": len(tokenizer), "decoder_start_token_id": start, "max_target_positions": 24, "d_model": 24}
    config = transformers.WhisperConfig(
        **_WHISPER | sizes | {"decoder_layers": 2, "begin_suppress_tokens": None} | changes
    )
    torch.manual_seed(0)
    network = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    network.generation_config = transformers.GenerationConfig(
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos")},
        decoder_start_token_id=start,
        no_timestamps_token_id=no_times,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe, "translate": translate},
        forced_decoder_ids=[[1, None], [2, transcribe]],
        max_length=24,
    )
    for part in (network, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=2)):
        part.save_pretrained(folder)
    return str(folder)
