"""Throwaway servers, workers and beats. The tests, the fault run and the benchmarks share them."""
