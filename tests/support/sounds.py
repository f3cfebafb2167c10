"""Synthesized speech and music, clips that hold them, and a pipeline that makes only sound."""

import av
import diffusers
import numpy as np
import torch
import transformers
from scipy import signal

from dqc.tools.demo import TOY_FLUX

RATE = 24_000
VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))


def speech(seconds=3, seed=0):
    """Syllables of a hiss, a pulse train through a vowel's three resonances, and a pause."""
    random, parts = np.random.default_rng(seed), []
    while sum(map(len, parts)) < seconds * RATE:
        pitch = np.linspace(*random.uniform(100, 160, 2), RATE // 5)
        voice = signal.sawtooth(2 * np.pi * np.cumsum(pitch) / RATE)
        vowel = sum(signal.lfilter(*signal.iirpeak(hz, 8, RATE), voice) for hz in random.choice(VOWELS))
        hiss = signal.sosfilt(signal.butter(4, 3500, "high", fs=RATE, output="sos"), random.normal(0, 0.03, RATE // 16))
        parts += [hiss * np.hanning(len(hiss)), vowel * signal.windows.tukey(len(vowel)), np.zeros(RATE // 20)]
    return _at_level(np.concatenate(parts)[: int(seconds * RATE)])


def music(seconds=3, seed=0):
    """Plucked chords, each with a cymbal."""
    random, time = np.random.default_rng(seed), np.arange(RATE // 4) / RATE

    def beat():
        notes = 220 * 2 ** ((random.integers(12) + np.array([0, 4, 7])) / 12)
        chord = sum(np.sin(2 * np.pi * note * n * time) / n**1.5 for note in notes for n in range(1, 13))
        return chord * np.exp(-5 * time) + random.normal(0, 0.15, len(time)) * np.exp(-40 * time)

    return _at_level(np.concatenate([beat() for _ in range(int(4 * seconds))]))


def _at_level(wave):
    return (0.1 * wave / wave.std()).astype(np.float32)


def write_clip(path, wave=None, frames=(), frame_rate=12, rate=RATE):
    """Without loss. `wave` is mono, or [channels, samples]."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("png", frame_rate, pix_fmt="rgb24") if len(frames) else None
        if video:
            video.height, video.width = frames[0].shape[:2]
        if wave is not None:
            layout = "mono" if wave.ndim == 1 else "stereo"
            sound = av.AudioFrame.from_ndarray(np.atleast_2d(wave).astype(np.float32), "fltp", layout)
            sound.sample_rate, track = rate, container.add_stream("pcm_f32le", rate, layout=layout)
            container.mux(track.encode(sound))
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        if video:
            container.mux(video.encode(None))


def sound_pipeline():
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    vae = diffusers.LongCatAudioDiTVae(
        channels=8, c_mults=[1, 2], strides=[8, 8], latent_dim=8, encoder_latent_dim=16, downsampling_ratio=64
    )
    return diffusers.LongCatAudioDiTPipeline(
        vae.eval(),
        transformers.UMT5EncoderModel(text).eval(),
        transformers.AutoTokenizer.from_pretrained(TOY_FLUX / "tokenizer_2"),
        _with_random_weights(
            diffusers.LongCatAudioDiTTransformer(dit_dim=32, dit_depth=1, dit_heads=2, dit_text_dim=32, latent_dim=8)
        ),
    )


def _with_random_weights(model):
    """Its gates and its head start at zero."""
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    return model.eval()
