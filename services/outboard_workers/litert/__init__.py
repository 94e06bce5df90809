"""Reading, editing and running .tflite files, for the two workers that write them."""
