"""Using a trained model, from a run or an ONNX file. Start at model.py."""
