"""Fourier transforms. ONNX holds a complex number along a last axis of two.

They are computed in float64, since an FFT's rounding in float32 swamps the quiet frequencies.
"""

import tensorflow as tf

from outboard_workers.tensorflow.onnx.ops.registry import padded, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor, counting, larger
from outboard_workers.tensorflow.onnx.values import Computed, Value


@translates("DFT")
def fourier_transform(
    x: Value, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Value:
    axis = x.axis(-2 if axis is None else axis)
    order = (*(each for each in range(x.rank - 1) if each != axis), axis, x.rank - 1)
    signal, size = x.held(order), x.size(axis)
    if inverse and onesided:
        count = length or 2 * (size - 1)
        real = tf.signal.irfft(_complex(signal), [count])
        return Computed(tf.cast(real[..., None], signal.dtype), order)
    if length:
        pads = [*[(0, 0)] * (x.rank - 2), (0, larger(length - size, 0)), (0, 0)]
        signal = padded(signal, pads)[..., :length, :]
    spectrum = (tf.signal.ifft if inverse else tf.signal.fft)(_complex(signal))
    return Computed(tf.cast(_pairs(spectrum, onesided), signal.dtype), order)


@translates("STFT")
def short_time_fourier_transform(
    x: Value, step: int, window: Value | None = None, length: int | None = None, *, onesided: int
) -> Value:
    signal = x.plain if x.rank == 3 else x.plain[..., None]
    size = length or (window.size(0) if window else x.size(1))
    places = counting((x.size(1) - size) // step + 1, 0, 2) * step + counting(size, 1, 2)
    frames = tf.cast(tf.gather(signal, places, axis=1), tf.float64)
    if window:
        frames *= tf.cast(window.plain, tf.float64)[:, None]
    return Computed(tf.cast(_pairs(tf.signal.fft(_complex(frames)), onesided), signal.dtype))


def _complex(x: Tensor) -> Tensor:
    real, *imaginary = tf.unstack(tf.cast(x, tf.float64), axis=-1)
    return tf.complex(real, imaginary[0] if imaginary else tf.zeros_like(real))


def _pairs(spectrum: Tensor, onesided: int) -> Tensor:
    if onesided:
        spectrum = spectrum[..., : Computed(spectrum).size(-1) // 2 + 1]
    return tf.stack([tf.math.real(spectrum), tf.math.imag(spectrum)], -1)
