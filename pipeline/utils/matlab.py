"""Reading one array from a MATLAB file."""

from pathlib import Path

import numpy as np

from pipeline.errors import JoloError


def read_matlab_array(path: Path, name: str) -> np.ndarray:
    """Return the variable `name`, with at least three axes."""
    from scipy.io import loadmat

    try:
        return np.atleast_3d(loadmat(str(path), variable_names=[name])[name])
    except Exception as error:  # SciPy raises many exception types for corrupt files
        raise JoloError(f"{path}: corrupt MATLAB file or missing {name} ({error!r})") from error
