"""ONNX Runtime's exceptions. Most are other names for ours, so that a handler for either catches both."""

from fusewright.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class NoSuchFile(ModelError):
    """The model's path leads nowhere."""


class ModelLoaded(Error):
    """Never raised, since a session is given its model only once. Clients list it with the others."""


InvalidArgument = InputError
InvalidGraph = InvalidProtobuf = NoModel = ModelError
NotImplemented = UnsupportedError
EPFail = EngineError = DeviceError
Fail = RuntimeException = Error  # ONNX Runtime raises these for faults of every kind

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]
