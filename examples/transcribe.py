"""Saves Whisper in 8 bits as one file that goes from the waveform to the text, and transcribes a WAV file with it.

The default file is synthetic speech, from Piper's LJ Speech voice.
"""

import sys
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import spotweld

MODEL = "openai/whisper-tiny"
SAMPLES = 30 * 16_000  # Whisper hears 30 s at a time.

processor: Any = transformers.AutoProcessor.from_pretrained(MODEL)
window, filters = torch.hann_window(400), torch.from_numpy(processor.feature_extractor.mel_filters).float().T


def log_mel(audio: torch.Tensor) -> torch.Tensor:
    power = torch.stft(audio, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
    levels = (filters @ power).clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


with wave.open(sys.argv[1] if len(sys.argv) > 1 else str(Path(__file__).with_name("speech.wav"))) as file:
    if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16_000):
        sys.exit("The file must have one channel of 16 bits at 16 kHz.")
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15

model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL)
compiled = spotweld.for_generation(model, example=torch.zeros(1, SAMPLES), preprocess=log_mel, quantize="int8")
with tempfile.TemporaryDirectory() as folder:
    compiled.save(f"{folder}/whisper.weld", ["avx2"], tokenizer=processor)
    whisper = spotweld.load(f"{folder}/whisper.weld")  # From here on, it needs neither torch nor transformers.

pieces = np.pad(samples, (0, -len(samples) % SAMPLES)).reshape(-1, SAMPLES)
print("".join(whisper.tokenizer.decode(tokens) for tokens in whisper.generate(pieces, num_beams=1)).strip())
