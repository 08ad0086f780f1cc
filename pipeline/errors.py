"""Exception types. The CLI prints a JoloError as a message, without a traceback."""


class JoloError(Exception):
    """Invalid input or an unusable environment. The message states the cause and the remedy."""


class VideoError(JoloError):
    """A video, an image directory or a depth file cannot be decoded completely."""


class NoPersonError(JoloError):
    """The poses contain no person."""


class NvdecUnusableError(Exception):
    """NVDEC is unavailable or returns incorrect frames. Stops the GPU worker; fails no clip."""
