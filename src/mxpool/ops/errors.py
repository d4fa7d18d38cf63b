"""The one error that pooling raises."""


class PoolingError(ValueError):
    """A parameter, shape or dtype that pooling cannot accept. MXNet reports it as MXNetError."""
