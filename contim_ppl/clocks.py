"""Clocks cut an axis into cells. A curve is constant on each, so every integral is exact."""

from contim_ppl.building.clocks import Clock, calendar, linear_lag, log_lag, periodic

__all__ = ["Clock", "calendar", "linear_lag", "log_lag", "periodic"]
