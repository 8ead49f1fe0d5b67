"""Float ops that ONNX Runtime fuses, and the experimental ops of old opsets. Importing one registers it.

Each is lowered to the layers that its unfused original would be, so the scheduler fuses both alike.

    attention          Attention and MultiHeadAttention, which share their masks
    grouped_attention  GroupQueryAttention, in which each sequence of a batch has a length of its own
    stateful           linear attention and short convolutions, whose state does not grow
    embeddings         of tokens and of positions
    normalization      layer and group norms, perhaps of a sum
    activations        the Gelus and their kin
    products           matrix products and convolutions, with transposes or an activation
    experts            a mixture of feed-forward layers
    experimental       what old opsets had on trial, and ops that the standard took up later
"""
