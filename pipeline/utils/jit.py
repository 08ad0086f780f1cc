"""Numba decorators for all compiled functions."""

from numba import njit

# Fused multiply-adds, but no implicit approximations or reassociation.
jit_fast = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz", "nnan"})
# For inner loops that allocate nothing: without reference counting, a call costs no atomics.
jit_inline = njit(error_model="numpy", forceinline=True, _nrt=False)
# For functions that depend on NaN semantics.
jit_exact = njit(cache=True, nogil=True, error_model="numpy")
