"""Loads a zero-shot detector of transformers, and runs it on images with fixed prompts."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import cv2
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.labeling.zero_shot.int8_linear import quantize_linear_layers
from edgeyolo_core.labeling.zero_shot.model_source import OWL_MODEL_TYPES

_SAFE_LOADING = {"local_files_only": True, "trust_remote_code": False}
_QUICK_GELU_GAIN = 1.702


class NetworkOutput(NamedTuple):
    """The predictions for one image. The fields are arguments of `select_candidates`."""

    cxcywh: np.ndarray
    logits: np.ndarray
    embeddings: np.ndarray


class OwlNetwork:
    """OWL-ViT or OWLv2, with `texts` embedded once.

    They were trained on images padded to a square. This omits the padding's patches, 42% of those of a 16:9 frame.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, processor: Any, texts: Sequence[str]) -> None:
        self._model = model
        clip_model = getattr(model, model.config.model_type)
        self._vision_model = clip_model.vision_model
        tokens = processor.tokenizer(list(texts), padding=True, return_tensors="pt").to(model.device)
        self._text_embeddings = clip_model.text_projection(clip_model.text_model(**tokens).pooler_output)[None]
        self._mean_rgb = 255 * torch.tensor(processor.image_processor.image_mean, device=model.device)
        self._std_rgb = 255 * torch.tensor(processor.image_processor.image_std, device=model.device)

    @torch.inference_mode()
    def quantize(self) -> None:
        """Convert the image encoder, which must be on an x86 CPU, to INT8."""
        if self._model.config.vision_config.hidden_act == "quick_gelu":
            # x * sigmoid(g * x) is silu(g * x) / g, which needs one pass over the features instead of three.
            for layer in self._vision_model.encoder.layers:
                layer.mlp.fc1.weight.mul_(_QUICK_GELU_GAIN)
                layer.mlp.fc1.bias.mul_(_QUICK_GELU_GAIN)
                layer.mlp.fc2.weight.div_(_QUICK_GELU_GAIN)
                layer.mlp.activation_fn = nn.SiLU(inplace=True)
        quantize_linear_layers(self._vision_model.encoder)

    @torch.inference_mode()
    def predict_boxes(self, image: np.ndarray) -> NetworkOutput:
        """Return one box for each patch of the BGR `image`."""
        model, vision_model, embedder = self._model, self._vision_model, self._vision_model.embeddings
        grid_side = model.num_patches_width
        rows, columns = (max(1, round(grid_side * side / max(image.shape[:2]))) for side in image.shape[:2])
        grid_indices = (torch.arange(rows)[:, None] * grid_side + torch.arange(columns)).flatten().to(model.device)
        patches = self._extract_patches(image, rows, columns)
        tokens = functional.linear(patches, embedder.patch_embedding.weight.flatten(1))
        positions = embedder.position_embedding.weight
        tokens = torch.cat([embedder.class_embedding + positions[:1], tokens + positions[1 + grid_indices]])
        tokens = vision_model.encoder(inputs_embeds=vision_model.pre_layernorm(tokens[None])).last_hidden_state
        tokens = vision_model.post_layernorm(tokens)
        features = model.layer_norm(tokens[:, 1:] * tokens[:, :1])
        logits, embeddings = model.class_predictor(features, self._text_embeddings)
        cxcywh = (model.box_head(features) + model.box_bias[grid_indices]).sigmoid()
        cxcywh *= cxcywh.new_tensor([grid_side / columns, grid_side / rows] * 2)
        outputs = (cxcywh, logits, functional.normalize(embeddings, dim=-1))
        return NetworkOutput(*(output[0].cpu().numpy() for output in outputs))

    def _extract_patches(self, image: np.ndarray, rows: int, columns: int) -> Tensor:
        """Resize `image` to `rows` x `columns` patches, and return each as one row of normalized planar RGB."""
        patch_px = self._model.config.vision_config.patch_size
        interpolation = cv2.INTER_AREA if image.shape[1] > columns * patch_px else cv2.INTER_CUBIC
        resized = cv2.resize(image, (columns * patch_px, rows * patch_px), interpolation=interpolation)
        pixels = torch.from_numpy(cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)).to(self._model.device)
        patches = pixels.view(rows, patch_px, columns, patch_px, 3).permute(0, 2, 4, 1, 3)
        patches = patches.reshape(rows * columns, 3, -1).float()
        return patches.sub_(self._mean_rgb[:, None]).div_(self._std_rgb[:, None]).flatten(1)


class GroundingDinoNetwork:
    """Grounding DINO, which fuses the image with one caption that consists of all `texts`."""

    def __init__(self, model: Any, processor: Any, texts: Sequence[str]) -> None:
        self._model = model
        self._image_processor = processor.image_processor
        self._tokens = processor.tokenizer(_format_caption(texts), return_tensors="pt").to(model.device)
        # The caption has a start token, and a period after each text.
        lengths = np.array([len(processor.tokenizer.tokenize(text.lower())) for text in texts])
        ends = np.cumsum(lengths + 1)
        self._token_slices = [slice(end - length, end) for end, length in zip(ends, lengths)]

    @torch.inference_mode()
    def predict_boxes(self, image: np.ndarray) -> NetworkOutput:
        """Return one box for each decoder query. A text's logit is the highest of its tokens'."""
        rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        pixels = self._image_processor(rgb, return_tensors="pt", input_data_format="channels_last")
        outputs = self._model(**pixels.to(self._model.device), **self._tokens)
        logits = torch.stack([outputs.logits[0, :, tokens].amax(1) for tokens in self._token_slices], 1)
        return NetworkOutput(outputs.pred_boxes[0].cpu().numpy(), logits.cpu().numpy(), np.empty((len(logits), 0)))


def load_network(directory: Path, prompts: Mapping[str, str], threads: int = 0) -> OwlNetwork | GroundingDinoNetwork:
    """Load the model in `directory` for the texts of `prompts`, on a GPU if there is one. It runs no code from there.

    `threads` is torch's thread count, or 0 for its default.

    Raises:
        UserError: A file is missing or corrupt, or a prompt is too long.
    """
    if threads:
        torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoProcessor.from_pretrained(directory, **_SAFE_LOADING)
        model, loading_info = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
            directory,
            use_safetensors=True,
            dtype=torch.float32,
            # Selects the default, instead of a kernel that config.json could name for download.
            attn_implementation=None,
            output_loading_info=True,
            **_SAFE_LOADING,
        )
    # For a corrupt file, tokenizers raises a plain Exception.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot load {directory}: {reason}. It needs a configuration, a tokenizer and .safetensors weights."
        ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(f"{directory} lacks {len(missing_keys)} weights, such as {missing_keys[0]}. Download it again.")
    # Without its files, a tokenizer loads with only its special tokens.
    if len(processor.tokenizer) <= len(processor.tokenizer.all_special_tokens):
        raise UserError(f"{directory} lacks the tokenizer's vocabulary. Download it again.")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    texts = list(prompts.values())
    config = model.config
    if config.model_type not in OWL_MODEL_TYPES:
        _check_token_count("The prompts together are", processor.tokenizer(_format_caption(texts)), config.max_text_len)
        return GroundingDinoNetwork(model, processor, texts)
    max_tokens = config.text_config.max_position_embeddings
    for name, text in prompts.items():
        _check_token_count(f"The prompt for {name!r} is", processor.tokenizer(text), max_tokens)
    network = OwlNetwork(model, processor, [_apply_template(text, processor.tokenizer, max_tokens) for text in texts])
    # The accuracy of INT8 has been measured only on the default model, whose patches are 32 pixels.
    is_x86_cpu = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if is_x86_cpu and config.vision_config.patch_size == 32:
        network.quantize()
    return network


def _apply_template(text: str, tokenizer: Any, max_tokens: int) -> str:
    """Return `text` in a caption template of OWL-ViT's training, if that fits. A bare noun scores far too low."""
    first_word = text.split()[0].lower()
    caption = f"a photo of {'' if first_word in ('a', 'an', 'the') else 'a '}{text}"
    return text if " photo of " in text or len(tokenizer(caption)["input_ids"]) > max_tokens else caption


def _format_caption(texts: Sequence[str]) -> str:
    return " ".join(f"{text.lower()}." for text in texts)


def _check_token_count(subject: str, tokens: Mapping[str, Sequence[int]], max_tokens: int) -> None:
    # Both counts include the start and end tokens.
    if (token_count := len(tokens["input_ids"])) > max_tokens:
        raise UserError(
            f"{subject} {token_count - 2} tokens long, but the model's limit is {max_tokens - 2}. Use fewer words."
        )
