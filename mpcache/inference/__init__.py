"""Using a trained model, from a run or an ONNX file, on new images."""
