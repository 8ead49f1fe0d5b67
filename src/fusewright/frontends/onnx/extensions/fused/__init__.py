"""Float ops that ONNX Runtime fuses, and the experimental ops of old opsets. Importing one registers it."""
