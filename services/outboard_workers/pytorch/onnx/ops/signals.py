"""Fourier transforms. ONNX holds a complex number along a last axis of two.

They are computed in float64, since an FFT's rounding in float32 swamps the quiet frequencies.
"""

import torch
from torch import Tensor

from outboard_workers.pytorch.onnx.ops.registry import op


@op("DFT")
def fourier_transform(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    signal, axis = _complex(x), (-2 if axis is None else axis) % x.ndim
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(signal, length, axis)
        return real.unsqueeze(-1).to(x.dtype)
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis)
    return _pairs(spectrum, axis, onesided).to(x.dtype)


@op("STFT")
def short_time_fourier_transform(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    signal = _complex(x if x.ndim == 3 else x.unsqueeze(-1))
    frames = signal.unfold(1, length or (x.shape[1] if window is None else len(window)), step)
    spectra = torch.fft.fft(frames if window is None else frames * window)
    return _pairs(spectra, 2, onesided).to(x.dtype)


def _complex(x: Tensor) -> Tensor:
    real, *imaginary = x.double().unbind(-1)
    return torch.complex(real, imaginary[0] if imaginary else torch.zeros_like(real))


def _pairs(spectrum: Tensor, axis: int, onesided: int) -> Tensor:
    if onesided:
        spectrum = spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1)
    return torch.view_as_real(spectrum)
