"""Several tenants share one paid API. `tasks` is the part to copy, and ``python -m example.paid_api`` runs it."""
