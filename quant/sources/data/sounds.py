"""A folder of sound files, through the model's own feature extractor."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from analyzer import QuantplanError

from ...progress import Tell
from ..models.source import Source
from .folders import files_in, opened
from .samples import OWN_INPUTS, Sample, example_tensors, from_hub, spread

SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"}

_LONGEST = 30.0  # seconds in one sample, which is all that Whisper reads
_SHORTEST = 0.1  # less does not fill a model's first convolutions
_INPUTS = {"input_features", "input_values"}


class Clip(NamedTuple):
    path: Path
    start: int
    stop: int


def reads_sound(source: Source) -> bool:
    return not _INPUTS.isdisjoint(example_tensors(source))


def read_sounds(folder: Path, source: Source, samples: int, tell: Tell) -> list[Sample]:
    from transformers import AutoFeatureExtractor

    paths = list(files_in(folder, SUFFIXES))
    if not paths:
        raise QuantplanError(f"There are no sound files in {folder}. Give WAV, FLAC, MP3 or Ogg files.")
    extractor = from_hub(source, "feature extractor", AutoFeatureExtractor.from_pretrained)
    if extractor is None:
        raise QuantplanError(f"{source.name} comes with no feature extractor. {OWN_INPUTS}")
    clips = [clip for clips in opened(paths, samples, _clips, (RuntimeError, ValueError), tell) for clip in clips]
    rate = extractor.sampling_rate
    return [
        dict(extractor(_wave(clip, rate), sampling_rate=rate, return_tensors="pt")) for clip in spread(clips, samples)
    ]


def _clips(path: Path) -> list[Clip]:
    """A long recording gives several samples."""
    import soundfile

    sound = soundfile.info(path)
    longest, shortest = int(_LONGEST * sound.samplerate), int(_SHORTEST * sound.samplerate)
    if sound.frames <= shortest:
        raise ValueError(f"it lasts only {sound.duration:.2f} seconds")
    return [Clip(path, start, start + longest) for start in range(0, sound.frames - shortest, longest)]


def _wave(clip: Clip, rate: int) -> np.ndarray:
    """In one channel, at this rate."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        channels, own_rate = soundfile.read(clip.path, start=clip.start, stop=clip.stop, always_2d=True)
    except RuntimeError as error:
        raise QuantplanError(f"{clip.path} is damaged ({error}). Remove it from the folder.") from error
    return resample_poly(channels.mean(1), rate, own_rate).astype(np.float32)
