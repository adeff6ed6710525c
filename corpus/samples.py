"""Seeded stand-ins for text, photographs, printed pages and speech."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from corpus.layout import Array, Feeds

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
SENTENCES = (
    "The ferry left the harbour twenty minutes late because of the fog.",
    "I loved it.",
    "A dull, overlong film that wastes a fine cast on a script nobody seems to have read twice.",
    "How do I reset the password on my router?",
    "Quarterly revenue rose 12% to $4.3 billion, although margins narrowed in Europe and Asia.",
    "Knead the dough for ten minutes, cover it, and leave it somewhere warm until it doubles.",
    "Terrible service, cold soup.",
    "The committee will meet again on Thursday to vote on the revised plan for the old library.",
)


def token_feeds(repo: str, names: Sequence[str]) -> list[Feeds]:
    """Tokenised text: 1x128 unpadded, 4 ragged rows, 8x128 padded, and one very short row."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repo)
    paragraphs = [" ".join(SENTENCES[: count + 1]) for count in range(8)]
    batches = (
        ([" ".join(SENTENCES * 2)], "max_length"),
        (list(SENTENCES[:4]), "longest"),
        (paragraphs, "max_length"),
        ([SENTENCES[1]], "longest"),
    )
    feeds = []
    for texts, padding in batches:
        encoded = tokenizer(
            texts,
            padding=padding,
            truncation=True,
            max_length=128,
            return_token_type_ids="token_type_ids" in names,
        )
        feeds.append({name: np.array(encoded[name], dtype=np.int64) for name in names})
    return feeds


def photos(
    shape: tuple[int, int, int],
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> Array:
    """Normalised NCHW images with a photograph's 1/f spectrum; shape is (batch, height, width)."""
    batch, height, width = shape
    rng = np.random.default_rng(shape)
    noise = rng.normal(size=(batch, 1, height, width))
    noise = noise + 0.4 * rng.normal(size=(batch, 3, height, width))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    field = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 0.004) ** 1.3, (height, width))
    pixels = np.clip(0.47 + 0.23 * field / field.std(), 0, 1)
    return np.asarray(
        (pixels - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1)), np.float32
    )


def printed(lines: Sequence[str], height: int, width: int, font_size: int) -> Array:
    """Dark text on a light page, as one CHW image scaled to [-1, 1]."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (width, height), (245, 243, 236))
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(page).multiline_text(
        (8, 4), "\n".join(lines), fill=(20, 20, 30), font=font, spacing=font_size
    )
    return np.asarray(page, dtype=np.float32).transpose(2, 0, 1) / 127.5 - 1


def voices(batch: int, samples: int, rate: int = 16000) -> Array:
    """Speech-like audio: harmonics of a gliding pitch under moving formants, cut into syllables."""
    rng = np.random.default_rng((batch, samples, rate))
    time = np.arange(samples) / rate

    def wobble(centre: float, depth: float, hertz: float) -> Array:
        offset = rng.uniform(0, 2 * np.pi, (batch, 1))
        return centre + depth * np.sin(2 * np.pi * hertz * time + offset)

    pitch = wobble(140, 30, 1.3)
    formants = (wobble(550, 220, 3.1), wobble(1500, 500, 2.3), wobble(2600, 200, 1.7))
    phase = 2 * np.pi * np.cumsum(pitch, axis=1) / rate
    audio = np.zeros((batch, samples))
    for harmonic in range(1, 22):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / 90) ** 2) for formant in formants)
        audio += gain / harmonic * np.sin(harmonic * phase)
    audio *= np.maximum(wobble(0.5, 0.7, 4.0), 0)
    audio = 0.5 * audio / np.abs(audio).max() + 0.003 * rng.normal(size=audio.shape)
    return np.asarray(audio, np.float32)
