"""Convert SmolVLM's weights to the two GGUF files that Ollama takes, which it cannot do itself.

Images are read at 256 pixels, not 512, which is several times quicker on a CPU. That is enough to
tell whether an image arrived, and no measure of the model.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from scripts.local_model import Model

PIXELS = 256


def convert(weights: Path) -> None:
    """Write text.gguf and projector.gguf beside the folder `weights`."""
    config = json.loads((weights / "config.json").read_bytes())
    text_config, vision_config = config["text_config"], config["vision_config"]
    text = gguf.GGUFWriter(weights.parent / "text.gguf", "llama")
    vision = gguf.GGUFWriter(weights.parent / "projector.gguf", "clip")
    describe_text_model(text, text_config)
    describe_tokenizer(text, weights / "tokenizer.json", text_config["vocab_size"])
    describe_projector(vision, config)
    text_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text_config["num_hidden_layers"])
    vision_names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.MMPROJ, vision_config["num_hidden_layers"]
    )
    for name, values in tensors(weights / "model.safetensors"):
        is_vision = "vision_model" in name or "connector" in name
        writer, names = (vision, vision_names) if is_vision else (text, text_names)
        if "position_embedding" in name:
            values = thinned(values, vision_config)
        elif not is_vision and re.search("[qk]_proj", name):
            values = interleaved(values, text_config["head_dim"])
        new_name = names.get_name(name.replace("text_model.", ""), (".weight", ".bias"))
        if values.ndim == 2 and ".embeddings." not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(new_name, values)
    for writer in (text, vision):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """A safetensors file's bfloat16 tensors as float32, since numpy has no bfloat16."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            halves = np.frombuffer(file.read(end - start), np.uint16)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def thinned(positions: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    """The grid of position embeddings for an image of `PIXELS`."""
    side, step = config["image_size"] // config["patch_size"], config["image_size"] // PIXELS
    return positions.reshape(side, side, -1)[::step, ::step].reshape(-1, positions.shape[1])


def interleaved(rows: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def describe_text_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["head_dim"])


def describe_tokenizer(writer: gguf.GGUFWriter, path: Path, size: int) -> None:
    tokenizer = json.loads(path.read_bytes())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    by_id = {number: token for token, number in (tokenizer["model"]["vocab"] | special).items()}
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(size)]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(special["<|im_start|>"])
    writer.add_eos_token_id(special["<end_of_utterance>"])
    writer.add_add_bos_token(False)


def describe_projector(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(PIXELS)
    writer.add_vision_preproc_image_size(PIXELS)  # Any larger, and an image is cut into tiles.
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)


VISION = Model(
    "smolvlm-256m",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "520 MB",
    modelfile=Path(__file__).with_name("Modelfile.vision"),
    convert=convert,
)
