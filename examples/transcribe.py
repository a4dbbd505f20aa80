"""Transcribes a WAV file with Whisper in 8 bits. The default file is synthetic speech, from Piper's LJ Speech voice."""

import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import spotweld

MODEL = "openai/whisper-tiny"

with wave.open(sys.argv[1] if len(sys.argv) > 1 else str(Path(__file__).with_name("speech.wav"))) as file:
    if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16_000):
        sys.exit("The file must have one channel of 16 bits at 16 kHz.")
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15

processor: Any = transformers.AutoProcessor.from_pretrained(MODEL)
whisper = spotweld.for_generation(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL), quantize="int8")
recognize = transformers.pipeline(
    "automatic-speech-recognition",
    whisper,
    tokenizer=processor.tokenizer,
    feature_extractor=processor.feature_extractor,
)
# Whisper follows a recording of over 30 s by its timestamps.
result: Any = recognize(samples, return_timestamps=len(samples) > 30 * 16_000, generate_kwargs={"num_beams": 1})
print(result["text"].strip())
