"""Post-training quantization of a float .tflite file.

``layers`` finds what can be quantized, ``calibration`` measures it on samples, ``builder`` writes a
model with a given precision for each layer, and ``search`` chooses those precisions by running such
models. ``quantizer`` is the way in.
"""
