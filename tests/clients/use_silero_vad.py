import json

import onnxruntime
import torch
from silero_vad import get_speech_timestamps, load_silero_vad

from corpus.samples import voices

silence = torch.zeros(8000)
audio = torch.cat([silence, torch.from_numpy(voices(1, 32000)[0]), silence])
model = load_silero_vad(onnx=True)
chances = model.audio_forward(audio, 16000).tolist()
found = {"exact": get_speech_timestamps(audio, model), "close": chances}
print(json.dumps({"by": onnxruntime.InferenceSession.__module__, **found}))
