"""Measurements on throwaway servers. Figures are comparable only within one run."""
