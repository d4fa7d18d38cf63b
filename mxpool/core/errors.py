"""The one error that mxpool's operators raise."""


class OperatorError(ValueError):
    """A parameter, shape or dtype that an operator refuses. MXNet reports it as MXNetError."""
