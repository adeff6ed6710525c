"""Tiny encoder-decoders in Optimum's layout, which need neither PyTorch nor Optimum."""

import json

import numpy as np
import onnx
import tokenizers

from tests.support.genai import END, write_folder

START, PAD, POSITIONS, CHANNELS, FRAMES = 257, 258, 48, 4, 12
_HEADER = '<ir_version: 10, opset_import: ["": 23]>'
_TYPES = {"float32": "float", "float16": "float16"}
_HEADS = "q_num_heads = 2, kv_num_heads = 2"
_TEXT_ENCODER = f"""
    encoder (int64[b, l] input_ids, int64[b, l] attention_mask)
        => (float[b, l, 32] last_hidden_state) {{
        word = Gather(words, input_ids)
        length = Shape<start = 1>(input_ids)
        place = Slice(places, zero, length)
        x = Add(word, place)
        is_real = Cast<to = 9>(attention_mask)
        row = Unsqueeze(is_real, axes)
        shape = Concat<axis = 0>(length, one)
        mask = Expand(row, shape)
        y = Attention<{_HEADS}>(x, x, word, mask)
        last_hidden_state = Add(x, y)
    }}"""
_AUDIO_ENCODER = f"""
    encoder (float[b, {CHANNELS}, {FRAMES}] input_features)
        => (float[b, {FRAMES // 2}, 32] last_hidden_state) {{
        x = Conv<strides = [2], pads = [1, 1]>(input_features, filters)
        last_hidden_state = Transpose<perm = [0, 2, 1]>(x)
    }}"""
_FIRST_STEP = """
    first (float[b, l, 32] encoder_hidden_states)
        => (float[b, 2, l, 16] "present.0.encoder.key",
            float[b, 2, l, 16] "present.0.encoder.value") {
        k = MatMul(encoder_hidden_states, to_key)
        v = MatMul(encoder_hidden_states, to_value)
        k4 = Reshape(k, split)
        v4 = Reshape(v, split)
        "present.0.encoder.key" = Transpose<perm = [0, 2, 1, 3]>(k4)
        "present.0.encoder.value" = Transpose<perm = [0, 2, 1, 3]>(v4)
    }"""
_DECODER = f"""
    decoder (int64[b, 1] input_ids,
             float[b, 2, p, 16] "past_key_values.0.decoder.key",
             float[b, 2, p, 16] "past_key_values.0.decoder.value",
             float[b, 2, l, 16] "past_key_values.0.encoder.key",
             float[b, 2, l, 16] "past_key_values.0.encoder.value")
        => (float[b, 1, 260] logits, float[b, 2, t, 16] "present.0.decoder.key",
            float[b, 2, t, 16] "present.0.decoder.value") {{
        word = Gather(words, input_ids)
        past = Shape<start = 2, end = 3>("past_key_values.0.decoder.key")
        place = Gather(places, past)
        x = Add(word, place)
        y, "present.0.decoder.key", "present.0.decoder.value" = Attention<{_HEADS}>
            (x, x, word, "", "past_key_values.0.decoder.key",
             "past_key_values.0.decoder.value")
        h = Add(x, y)
        h4 = Reshape(h, split)
        q = Transpose<perm = [0, 2, 1, 3]>(h4)
        z4 = Attention(q, "past_key_values.0.encoder.key", "past_key_values.0.encoder.value")
        z = Reshape(z4, joined)
        last = Add(h, z)
        scores = MatMul(last, head)
        logits = Add(scores, bias)
    }}"""


def write_encoder_decoder(
    folder, *, audio=False, dtype="float32", positions=POSITIONS, **generation
):
    """Its graphs are under onnx/. Its tokenizer has a token for each byte, and ends each text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(write_folder(folder) / "tokenizer.json"))
    for file in folder.iterdir():
        file.unlink()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|end|>", special_tokens=[("<|end|>", END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))

    (folder / "onnx").mkdir()
    encoder = _AUDIO_ENCODER if audio else _TEXT_ENCODER
    graphs = {"encoder": encoder, "decoder": _FIRST_STEP, "decoder_with_past": _DECODER}
    for name, text in graphs.items():
        model = onnx.parser.parse_model(_HEADER + text.replace("float[", f"{_TYPES[dtype]}["))
        read = {x for node in model.graph.node for x in node.input}
        for constant, value in _constants(dtype, positions).items():
            if constant in read:
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, constant))
        onnx.save(model, folder / "onnx" / f"{name}_model.onnx")

    config = {"model_type": "tiny", "is_encoder_decoder": True, "vocab_size": 260, "d_model": 32}
    config |= {"decoder_layers": 1, "num_heads": 2, "max_position_embeddings": positions}
    config |= {"num_mel_bins": CHANNELS} if audio else {}
    tokens = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": PAD}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(tokens | generation))
    return folder


def _constants(dtype, positions):
    random = np.random.default_rng(0)
    shapes = {"words": (260, 32), "places": (positions, 32), "filters": (32, CHANNELS, 3)}
    shapes |= {"to_key": (32, 32), "to_value": (32, 32), "head": (32, 260)}
    weights = {name: random.normal(0, 0.4, x).astype(np.float32) for name, x in shapes.items()}
    # Texts are of letters, and end at different lengths.
    weights["bias"] = np.full(260, -30, np.float32)
    weights["bias"][64:90], weights["bias"][END] = 0, 4
    sizes = {"zero": [0], "one": [1], "axes": [1, 2], "split": [0, 0, 2, 16], "joined": [0, 1, 32]}
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    return weights | {name: np.array(x, np.int64) for name, x in sizes.items()}
