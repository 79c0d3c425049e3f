"""Real video files, and tiny random encoders of the real classes."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import isotrain
from isotrain.models import OpenSoraAutoencoder, STDiT3, STDiT3Config
from tests.tiny import make_tokenizer, write_jsonl

MODELS = {
    "stdit3": "model={type: STDiT3-T/2, overrides: {hidden_size: 24, num_heads: 3, depth: 2, drop_path: 0.3}}",
    "dit": "model={type: DiT-S/2, overrides: {hidden_size: 24, num_heads: 3, depth: 2}}",
}
_TWO_LEVELS = {"block_out_channels": (4, 8), "norm_num_groups": 2, "latent_channels": 3}
_TWO_LEVELS |= {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
AUTOENCODERS = {
    "AutoencoderKL": _TWO_LEVELS | {"scaling_factor": 0.7, "shift_factor": 0.2},
    "VQModel": _TWO_LEVELS | {"num_vq_embeddings": 32, "vq_embed_dim": 2},
    "AutoencoderKLWan": {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 1, 1], "num_res_blocks": 1}
    | {"temperal_downsample": [True, True], "latents_mean": [0.3, -0.2], "latents_std": [2.0, 0.5]},
    "AutoencoderKLLTXVideo": {"latent_channels": 2, "patch_size": 2, "scaling_factor": 0.8}
    | {f"{side}block_out_channels": (8,) * 4 for side in ("", "decoder_")}
    | {f"{side}layers_per_block": (1,) * 5 for side in ("", "decoder_")}
    | {f"{side}spatio_temporal_scaling": (True, False, False, False) for side in ("", "decoder_")},
    "AutoencoderKLHunyuanVideo": {"latent_channels": 2, "block_out_channels": (4,) * 4, "norm_num_groups": 2}
    | {"layers_per_block": 1},
}


def save_autoencoder(kind, folder, seed=0):
    import diffusers

    torch.manual_seed(seed)
    network = getattr(diffusers, kind)(**AUTOENCODERS[kind])
    with torch.no_grad():
        for tensor in [*network.parameters(), *network.buffers()]:
            tensor += 0.1 * torch.randn_like(tensor)
    network.save_pretrained(folder)
    return f"model.compressor={{type: {'vqvae' if kind == 'VQModel' else 'vae'}, name: {folder}}}"


def save_text_encoder(kind, folder, seed=0):
    tokenizer = make_tokenizer(bos=True)
    torch.manual_seed(seed)
    if kind == "t5":
        sizes = {"d_model": 12, "d_kv": 4, "d_ff": 9, "num_layers": 1, "num_heads": 2}
        network = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(tokenizer), **sizes))
    else:
        sizes = {"hidden_size": 12, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = sizes | {
            "vocab_size": len(tokenizer),
            "max_position_embeddings": 9,
            "bos_token_id": 1,
            "eos_token_id": 0,
        }
        network = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=sizes))
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def picture(time, height, width, seed=0):
    """Smooth colours that drift with time."""
    phases = np.random.default_rng(seed).uniform(0, 6, 3)
    y, x = np.mgrid[:height, :width]
    waves = np.sin((4 * x / width + 2 * y / height + 5 * time)[..., None] + phases)
    return (127 + 110 * waves).astype(np.uint8)


def write_clip(path, times, height=20, width=28, seed=0, codec="ffv1", pixels="bgr0", **options):
    """With a frame at each of `times`, in seconds."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=round(1 / min(np.diff(times))))
        stream.height, stream.width, stream.pix_fmt = height, width, pixels
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for time in times:
            frame = av.VideoFrame.from_ndarray(picture(time, height, width, seed), format="rgb24")
            frame.pts, frame.time_base = round(time * 1000), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_clip(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_footage(folder):
    """Landscape and portrait clips of several lengths and an image, with captions of 2 to 21 tokens."""
    folder.mkdir(parents=True)
    shapes = [(6, 20, 28), (9, 20, 28), (40, 20, 28), (5, 30, 18), (7, 20, 28), (3, 20, 28)]
    rows = [{"path": "still.png", "text": "a"}]
    Image.fromarray(picture(0, 22, 22)).save(folder / "still.png")
    for number, (frames, height, width) in enumerate(shapes):
        write_clip(folder / f"{number}.mkv", np.arange(frames) / 8, height, width, seed=number)
        rows.append({"path": f"{number}.mkv", "text": "the" + " cat" * [2, 19, 5, 1, 7, 3][number]})
    return write_jsonl(folder / "metadata.jsonl", rows)


def configure_video(folder, inputs, *overrides, model="stdit3"):
    """`inputs` are a table and a text encoder. No sequence group divides the grids of 3 by 5 and 5 by 3 patches."""
    table, text_encoder = inputs
    tree = {"task": "video", "output": str(folder / "run"), "train": {"precision": "fp32", "batch_size": 5}}
    tree["data"] = {"train": table, "buckets": [{"size": size, "frames": [1, 3, 5]} for size in ("10x6", "6x10")]}
    tree["eval"] = {"sampler_steps": 3, "samples": 1}
    return isotrain.load_config(tree, [MODELS[model], f"model.text_encoder={text_encoder}", *overrides])


def save_wan(folder, **changes):
    """A whole pipeline, with 3 heads. Its autoencoder halves a clip twice in time and twice in space."""
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "ffn_dim": 37, "num_layers": 2, "freq_dim": 16}
    transformer = diffusers.WanTransformer3DModel(in_channels=2, out_channels=2, text_dim=12, **sizes | changes)
    with torch.no_grad():
        for vector in (parameter for parameter in transformer.parameters() if parameter.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)
    text = transformers.UMT5Config(vocab_size=384, d_model=12, d_kv=4, d_ff=9, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKLWan(**AUTOENCODERS["AutoencoderKLWan"], scale_factor_spatial=4)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    parts = transformers.ByT5Tokenizer(), transformers.UMT5EncoderModel(text), vae, scheduler, transformer
    diffusers.WanPipeline(*parts).save_pretrained(folder)
    return str(folder)


def save_opensora(folder):
    """A tiny transformer and autoencoder, laid out as the released ones are. Returns the settings that name them."""
    torch.manual_seed(0)
    transformer = STDiT3(STDiT3Config(hidden_size=24, num_heads=3, depth=1, caption_channels=12, model_max_length=40))
    spatial = {"_class_name": "AutoencoderKL", "block_out_channels": [2, 4, 4, 6], "norm_num_groups": 2}
    spatial |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    temporal = {"type": "VAE_Temporal", "filters": 2, "num_groups": 2, "num_res_blocks": 1}
    autoencoder = OpenSoraAutoencoder(spatial, temporal)
    with torch.no_grad():
        for tensor in [*transformer.parameters(), autoencoder.shift, autoencoder.scale]:
            tensor += 0.1 * torch.randn_like(tensor)
    transformer.save_pretrained(folder / "transformer")
    bookkeeping = {"architectures": ["STDiT3"], "torch_dtype": "float32", "transformers_version": "4.39.3"}
    (folder / "transformer/config.json").write_text(json.dumps(transformer.config.model_dump() | bookkeeping))
    (folder / "autoencoder/vae").mkdir(parents=True)
    config = {"model_type": "VideoAutoencoderPipeline", "micro_frame_size": 17, "vae_temporal": temporal}
    config["vae_2d"] = {"from_pretrained": ".", "subfolder": "vae", "type": "VideoAutoencoderKL"}
    (folder / "autoencoder/config.json").write_text(json.dumps(config))
    (folder / "autoencoder/vae/config.json").write_text(json.dumps(spatial))
    save_file(autoencoder.state_dict(), folder / "autoencoder/model.safetensors")
    return [f"model.name={folder}/transformer", f"model.compressor.name={folder}/autoencoder"]
