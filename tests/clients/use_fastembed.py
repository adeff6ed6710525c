import json
from pathlib import Path

import onnxruntime
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download

name = "Xenova/all-MiniLM-L6-v2"
hf_hub_download(name, "onnx/model.onnx")
for file in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
    folder = Path(hf_hub_download(name, f"{file}.json")).parent
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
model = TextEmbedding(name, specific_model_path=str(folder), cuda=False)
texts = ["Preheat the oven.", "Warm the stove before you start to bake.", "The train is late."]
vectors = [vector.tolist() for vector in model.embed(texts, batch_size=2)]
found = {"exact": list(map(len, vectors)), "close": vectors}
print(json.dumps({"by": onnxruntime.InferenceSession.__module__, **found}))
