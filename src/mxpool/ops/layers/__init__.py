"""The channels-last layers around pooling: convolution, batch normalization, concat, transpose."""
