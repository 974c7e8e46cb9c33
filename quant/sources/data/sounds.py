"""Sounds, through the model's own feature extractor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from analyzer import QuantplanError

from ...progress import Tell
from ..models.preprocessors import FEATURE_EXTRACTOR, OWN_INPUTS, preprocessor_of
from ..models.source import Source
from .media import Media, opened
from .samples import Sample, example_tensors, spread

SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"}

_LONGEST = 30.0  # seconds in one sample, which is all that Whisper reads
_SHORTEST = 0.1  # less does not fill a model's first convolutions
_FAULTS = (OSError, RuntimeError, ValueError)
_INPUTS = {"input_features", "input_values"}


class Clip(NamedTuple):
    file: Media
    start: int
    stop: int


def reads_sound(source: Source) -> bool:
    return not _INPUTS.isdisjoint(example_tensors(source))


def read_sounds(files: Sequence[Media], source: Source, samples: int, tell: Tell) -> list[Sample]:
    extractor = preprocessor_of(source, FEATURE_EXTRACTOR)
    if extractor is None:
        raise QuantplanError(f"{source.name} comes with no feature extractor. {OWN_INPUTS}")
    clips = [clip for clips in opened(files, samples, _clips, _FAULTS, tell) for clip in clips]
    rate = extractor.sampling_rate
    return [
        dict(extractor(_wave(clip, rate), sampling_rate=rate, return_tensors="pt")) for clip in spread(clips, samples)
    ]


def _clips(file: Media) -> list[Clip]:
    """A long recording gives several samples."""
    import soundfile

    with file.open() as stream:
        sound = soundfile.info(stream)
    longest, shortest = int(_LONGEST * sound.samplerate), int(_SHORTEST * sound.samplerate)
    if sound.frames <= shortest:
        raise ValueError(f"it lasts only {sound.duration:.2f} seconds")
    return [Clip(file, start, start + longest) for start in range(0, sound.frames - shortest, longest)]


def _wave(clip: Clip, rate: int) -> np.ndarray:
    """In one channel, at this rate."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        with clip.file.open() as stream:
            channels, own_rate = soundfile.read(stream, start=clip.start, stop=clip.stop, always_2d=True)
    except RuntimeError as error:
        raise QuantplanError(f"{clip.file.name} is damaged ({error}). Remove it from the data.") from error
    return resample_poly(channels.mean(1), rate, own_rate).astype(np.float32)
