"""The log of drops, lost leases, the fates of slots and operators' actions.

`recorder` collects events in memory, `batch` merges storms and writes, `layout` says where an event is in the store,
`trimming` keeps the bounds, and `search` reads.
"""
