"""Excitation between event streams whose timestamps are noisy.

Shifting each event at random leaves a Hawkes process's integrated cumulants unchanged (Trouleau
et al., "Cumulants of Hawkes Processes are Robust to Observation Noise"), so matching them recovers
the excitation matrix where a likelihood does not.

The modules behind `nphc` import NumPy alone: loading SciPy or JAX takes longer than the fit.
"""
