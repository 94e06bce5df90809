"""The TFLite runtime's edge: its interpreter, and its quantization."""
