import json

import onnxruntime
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

page = Image.new("RGB", (480, 320), "white")
text = "Preheat the oven\nto 220 degrees"
ImageDraw.Draw(page).text((30, 60), text, "black", ImageFont.load_default(44), spacing=60)
read = RapidOCR(params={"Det.limit_side_len": 320})(page)
found = {"exact": [read.txts, read.boxes.tolist()], "close": read.scores}
print(json.dumps({"by": onnxruntime.InferenceSession.__module__, **found}))
