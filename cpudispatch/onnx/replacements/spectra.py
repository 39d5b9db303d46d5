"""The short-time Fourier transform."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..operators.registry import Call, check_shape
from .registry import replaces


@replaces("STFT")
def stft(
    call: Call,
    signal: np.ndarray,
    frame_step: np.ndarray,
    window: np.ndarray | None = None,
    frame_length: np.ndarray | None = None,
) -> np.ndarray:
    """PyTorch writes a real signal without the last axis that ONNX asks for."""
    if signal.ndim < 2 or signal.shape[2:] not in ((), (1,), (2,)):
        raise ValueError(f"the signal must have shape (batch, length, 1 or 2), got {signal.shape}")
    is_complex, is_onesided = signal.shape[2:] == (2,), call.attribute("onesided", 1)
    if is_complex and is_onesided:
        raise ValueError("the transform of a complex signal cannot be onesided")
    # In float32 the faint bins of a steady signal round to 0 + 0i, and a phase made by Div and Atan is NaN.
    wide = signal.astype(np.float64)
    samples = wide[..., 0] + 1j * wide[..., 1] if is_complex else wide.reshape(signal.shape[:2])

    step, length = frame_step.item(), signal.shape[1] if window is None else window.size
    length = length if frame_length is None else frame_length.item()
    check_shape("the window", window, length)
    if step < 1 or not 0 < length <= signal.shape[1]:
        raise ValueError(f"frames of {length} every {step} samples do not fit a signal of {signal.shape[1]}")
    frames = sliding_window_view(samples, length, axis=1)[:, ::step]
    spectra = (np.fft.rfft if is_onesided else np.fft.fft)(frames if window is None else frames * window)
    return np.stack([spectra.real, spectra.imag], axis=-1, dtype=signal.dtype)
