"""A fault run: real workers and beats under a seeded mix of faults, and a checker that judges their history."""
