"""Lets many workers share a table of the user's own."""

from celery_dblock.rows.claim import Claim, claim_rows

__all__ = ["Claim", "claim_rows"]
