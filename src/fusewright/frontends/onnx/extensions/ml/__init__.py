"""The ops of `ai.onnx.ml`. Importing one registers it."""
