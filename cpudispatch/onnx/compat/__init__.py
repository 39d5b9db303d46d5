"""What it takes to stand in ONNX Runtime's place: its session class around a `Model`, and the patch."""
