"""The ops of `ai.onnx.ml`, and those of ONNX Runtime's own that skl2onnx writes. Importing one registers it.

The standard leaves much open, and converters are tested against ONNX Runtime, so its answers count.

    base.py      what the ops share: attributes, refusals, rows of features
    scores.py    what turns scores into probabilities and labels
    trees.py, linear.py, svm.py
                 the models
    features.py  numeric preprocessing
    encoders.py  look-ups of categories
    maps.py      dicts in and out
    text.py      tokens and their hashes
"""
