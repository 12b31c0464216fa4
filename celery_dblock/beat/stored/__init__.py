"""Entries that are kept in the store, and may change while beats run.

A beat keeps none of them in memory. `catalog` stores each with a *reminder* for its next slot, and `agenda` reads an
entry when its reminder is due. So a beat's work grows with the slots that it sends, and not with the entries.
"""
