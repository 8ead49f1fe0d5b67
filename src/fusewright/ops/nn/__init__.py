"""The layers of neural networks, as functions from graph values to primitives. They know of no front end.

A layer that needs to know about sizes takes a `LoweringContext` first, which guards whatever it learns. Images have the
shape (batch, channels, *pixels). Only strides say where the channels lie in memory.

A layer with weights comes as two functions. `prepare_...` puts them in the form that its kernel reads, which a front
end does once for a constant. The other takes that `Prepared` form.

`windows` describes what `convolution`, `winograd` and `pooling` slide over an image. `linear` multiplies matrices, and
`attention` and `recurrence` work along sequences. `quantization` converts to and from integers, `integer_products`
multiplies bytes, and `blocked` multiplies by weights of a few bits that have a scale for each block.
"""
